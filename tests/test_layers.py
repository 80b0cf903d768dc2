"""The layers whose derivatives are written out, against PyTorch's."""

import jax
import numpy as np
import torch
from small_steps import assert_close

import rtd_jax
from rtd_jax.nn.layers import gelu
from rtd_jax.nn.products import bfloat16_matmul


def test_gelu_has_pytorchs_values_and_first_two_derivatives():
    x = np.concatenate([np.linspace(-8, 8, 401), [-1e4, 1e4]], dtype=np.float32)
    wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected, function = torch.nn.functional.gelu(wide), gelu
    for _ in range(3):
        np.testing.assert_allclose(jax.vmap(function)(x), expected.detach(), 1e-6, 2e-6)
        [expected] = torch.autograd.grad(expected.sum(), wide, create_graph=True)
        function = jax.grad(function)


def test_a_bfloat16_product_rounds_its_operands_and_nothing_else_in_both_directions():
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in [(40, 96), (96, 24), (40, 24)]]
    output, pull = jax.vjp(bfloat16_matmul, *arrays[:2])

    x, kernel, slope = (torch.tensor(each).bfloat16().double().requires_grad_() for each in arrays)
    expected = [x @ kernel, *torch.autograd.grad(x @ kernel, [x, kernel], slope)]
    assert_close([output, *pull(arrays[2])], [each.detach().numpy() for each in expected], 1e-6)


def test_a_callers_own_network_has_forward_mode_derivatives_in_bfloat16_on_a_cpu():
    config, tokens = rtd_jax.get_config("smoke:cpu"), np.ones((1, 8), np.int32)
    config.hardware.dtype = "bfloat16"
    model = rtd_jax.Discriminator.from_config(config, 16)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    slope = jax.eval_shape(lambda v: jax.jvp(lambda v: model.apply(v, tokens), [v], [v]), variables)
    assert slope[1].shape == tokens.shape
