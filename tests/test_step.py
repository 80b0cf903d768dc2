import jax
import numpy as np
import optax
import pytest
import torch
from flax.traverse_util import flatten_dict
from small_steps import (
    MODERN,
    assert_close,
    bare_state,
    gradients_of,
    large_params,
    make_feed,
    make_objective,
    state_of,
    uneven_batch,
)

from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.errors import UserError
from rtd_jax.training.optimizer import Schedule, direction
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.step import TrainStep
from rtd_jax.training.trainer import Trainer

pytestmark = pytest.mark.slow


def gradients(changes, microbatches=1):
    objective = make_objective(changes)
    step = TrainStep(objective, OptimizerConfig(), microbatches)
    return gradients_of(step)(bare_state(large_params(objective)), make_feed(uneven_batch(32)))


def make_trainer(changes=None, name="adamw", **options):
    optimizer = OptimizerConfig(name=name, warmup_steps=0, weight_decay=0)
    return Trainer(
        make_objective(changes), optimizer, DeviceLayout("pmap"), steps=10, rows=8, **options
    )


@pytest.mark.parametrize("changes", [{}, {"objective.name": "mlm", "objective.reduction": "sum"}])
def test_four_microbatches_with_uneven_padding_give_the_gradient_of_one_batch(changes):
    assert_close(gradients(changes, microbatches=4), gradients(changes), 1e-5)


@pytest.mark.parametrize("architecture", [{}, MODERN])
def test_remat_and_scan_change_no_result_even_with_dropout(architecture):
    changes = architecture | {"objective.name": "mlm", "model.layers": 4}
    tuned = changes | {"hardware.remat": True, "hardware.scan": True}
    assert_close(gradients(tuned), gradients(changes), 1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("paper_adam", {}), ("muon", MODERN | {"objective.correction_weight": 1.0})],
)
def test_one_update_moves_every_parameter_and_the_output_layer_stays_the_table(name, changes):
    trainer = make_trainer(changes, name)
    state = state_of(trainer)
    before = trainer.layout.to_host(state.params)
    after = trainer.layout.to_host(trainer.step(state, uneven_batch(8))[0].params)
    moved = flatten_dict(jax.tree.map(lambda a, b: (a != b).any(), before, after))
    assert [path for path, changed in moved.items() if not changed] == []

    tables = [path for path, leaf in flatten_dict(after).items() if leaf.shape == (256, 32)]
    assert tables == [("embeddings", "tokens")]
    generator = trainer.objective.model.bind({"params": after}).generator
    guesses = generator.guess(np.ones((1, 1, generator.spec.width), np.float32))
    assert (guesses.table == after["embeddings"]["tokens"]).all()


def test_an_update_that_is_not_finite_is_skipped_and_counted():
    trainer, batch = make_trainer({}, "paper_adam"), uneven_batch(8)
    state, _ = trainer.step(state_of(trainer), batch)
    before = trainer.layout.to_host(state)
    poisoned = batch._replace(tokens=np.where(batch.tokens > 4, 9999, batch.tokens))
    for count in (1, 2):
        state, report = trainer.step(state, poisoned)
        assert report.skipped == report.skipped_in_a_row == count
    after = trainer.layout.to_host(state)
    jax.tree.map(np.testing.assert_array_equal, before[2:4], after[2:4])

    state, report = trainer.step(state, batch)
    assert (state.step, report.skipped, report.skipped_in_a_row) == (4, 2, 0)
    assert report.learning_rate == pytest.approx(5e-4 * 0.7)


def test_the_microbatch_is_the_largest_that_fits_and_divides():
    assert [make_trainer(microbatch_size=n).microbatch_size for n in (3, 7, 99)] == [2, 4, 8]


def test_running_out_of_memory_names_the_setting_to_lower():
    message = r"lower hardware.microbatch_size \(now 8\)"
    with pytest.raises(UserError, match=message), make_trainer().explaining_memory():
        jax.jit(lambda x: x + jax.numpy.ones((2**24, 2**24)))(1.0).block_until_ready()


def test_the_schedule_is_a_warm_up_times_a_decay_from_step_zero():
    config = OptimizerConfig(learning_rate=2.0, warmup_steps=10)
    rates = [float(Schedule.of(config, 100).rate(step)) for step in (0, 4, 9, 50, 99)]
    assert rates == pytest.approx([2 * 0.1, 2 * 0.5 * 0.96, 2 * 0.91, 2 * 0.5, 2 * 0.01])


def random_tree(seed):
    rng = np.random.default_rng(seed)
    shapes = {"kernel": (8, 24), "bias": (24,), "scale": (24,)}
    return {"block_0": {k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()}}


def follow(config, steps=3, rate=0.1):
    params = random_tree(0)
    rule = direction(config)
    state, update = rule.init(params), jax.jit(rule.update)
    for step in range(steps):
        updates, state = update(random_tree(step + 1), state, params)
        params = jax.tree.map(lambda p, u: p - rate * u, params, updates)
    return params["block_0"]


def test_the_papers_adam_has_no_bias_correction_and_spares_norms_and_biases():
    expected = {name: np.float64(value) for name, value in random_tree(0)["block_0"].items()}
    mu, nu = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for step in range(3):
        gradient = random_tree(step + 1)["block_0"]
        norm = np.sqrt(sum((np.float64(g) ** 2).sum() for g in gradient.values()))
        for name in expected:
            mu[name] = 0.9 * mu[name] + 0.1 * gradient[name] / norm
            nu[name] = 0.999 * nu[name] + 0.001 * (gradient[name] / norm) ** 2
            decay = 0.01 * expected[name] * (name == "kernel")
            expected[name] -= 0.1 * (mu[name] / (np.sqrt(nu[name]) + 1e-6) + decay)
    assert_close(follow(OptimizerConfig(name="paper_adam")), expected, 1e-5)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_adamw_and_muon_are_pytorchs(name):
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in random_tree(0)["block_0"].items()}
    kernel, *others = weights.values()
    optimizers = [
        torch.optim.AdamW(others, 0.1, eps=1e-6, weight_decay=0),
        torch.optim.AdamW([kernel], 0.1, eps=1e-6, weight_decay=0.01)
        if name == "adamw"
        else torch.optim.Muon([kernel], 0.1, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
    ]
    steps = 3 if name == "adamw" else 1  # optax corrects the bias of Muon's momentum; PyTorch not
    for step in range(steps):
        for key, gradient in random_tree(step + 1)["block_0"].items():
            weights[key].grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    theirs = {key: weight.detach().numpy() for key, weight in weights.items()}
    # PyTorch orthogonalises in bfloat16.
    assert_close(
        follow(OptimizerConfig(name=name), steps), theirs, 1e-5 if name == "adamw" else 1e-3
    )


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_is_optaxs_over_several_steps(shape):
    """optax corrects its momentum's bias, which ends once its count of steps is high."""
    random = np.random.default_rng(0)

    def two_blocks():
        return {f"block_{n}": {"kernel": random.normal(size=shape).astype("f4")} for n in (0, 1)}

    params = two_blocks()
    ours = direction(OptimizerConfig(name="muon", clip_norm=1e9))
    theirs = optax.contrib.muon(-1.0, weight_decay=0.01, consistent_rms=0.2)
    rules = [jax.jit(rule.update) for rule in (ours, theirs)]
    states = [ours.init(params), optax.tree.set(theirs.init(params), count=np.int32(10_000))]
    for _ in range(6):
        gradient = two_blocks()
        results = [f(gradient, state, params) for f, state in zip(rules, states, strict=True)]
        updates, states = zip(*results, strict=True)
        assert_close(*updates, 1e-4)
