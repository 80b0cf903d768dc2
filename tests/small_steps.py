"""Small objectives, batches and steps for the tests of the method and of training."""

from functools import partial

import jax
import numpy as np

from rtd_jax.config.parsing import update
from rtd_jax.config.recipes import load_recipe
from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.data.batch import Batch, Vocabulary
from rtd_jax.models.bert import Bert
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.objectives.catalog import fresh_networks, objective_class
from rtd_jax.training.optimizer import Schedule
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.step import StepInput, TrainState, row_keys

CLS, PAD, SEP, UNK, MASK = SPECIALS = (0, 1, 2, 3, 4)
VOCABULARY = Vocabulary(200, PAD, CLS, SEP, MASK, SPECIALS)
MODERN = {"model.architecture": "modern", "generator.width": None}


def recipe(changes=None, name="smoke"):
    return update(load_recipe(name), changes or {})


def make_objective(changes=None, name="smoke", vocabulary=VOCABULARY):
    config = recipe(changes, name)
    networks, compute = fresh_networks(config, vocabulary.size), ComputeOptions.of(config.hardware)
    return objective_class(config)(config, networks, vocabulary, compute)


def small_spec(family=Bert, vocab_size=50, **sizes):
    usual = {"layers": 1, "width": 16, "heads": 2, "feed_forward_width": 32, "max_positions": 64}
    return family(vocab_size=vocab_size, embedding_width=16, **usual | sizes)


def large_params(objective, seed=0):
    """Weights, norms and biases that are all far from where they start, so that faults show."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        return rng.normal(float(path[-1].key == "scale"), 0.2, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(objective.init, jax.random.key(0)))


def make_batch(rows, length=16, seed=0):
    """`rows` gives, for each row, how many words each of its pieces has."""
    rng = np.random.default_rng(seed)
    tokens = np.full((len(rows), length), PAD, np.int32)
    segments = np.zeros_like(tokens)
    for row, pieces in enumerate(rows):
        start = 0
        for number, words in enumerate(pieces, 1):
            stop = start + words + 2
            tokens[row, start:stop] = [CLS, *rng.integers(5, VOCABULARY.size, words), SEP]
            segments[row, start:stop] = number
            start = stop
    return Batch(tokens, segments, rng.integers(0, 2, tokens.shape, np.int32) * (segments > 0))


def uneven_batch(rows, seed=0):
    sizes = np.random.default_rng(seed).integers(1, 15, rows)
    return make_batch([[size] if size > 5 else [size, 3] for size in sizes], seed=seed)


def make_feed(batch, rows=None):
    rows = np.arange(len(batch.tokens), dtype=np.int32) if rows is None else rows
    return StepInput.of(batch, rows, 0, Schedule.of(OptimizerConfig(), 10))


def gradients_of(step):
    """`TrainStep.gradients` on one device, as a function of the state and the input."""
    spread = DeviceLayout("jit")._spread_rows
    return jax.jit(lambda state, inputs: step.gradients(state, inputs, spread))


def bare_state(params):
    """A state with no optimizer, which is enough for gradients."""
    zero = np.zeros((), np.int32)
    return TrainState(zero, np.array([1, 2], np.uint32), params, (), zero, zero)


def state_of(trainer):
    """A state with large weights. It is much quicker to make than a fresh one."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes)
    return trainer.layout.place(zeros._replace(params=large_params(trainer.objective)))


def _one_pass(objective, params, batch, step):
    keys = row_keys(jax.random.key(0), np.arange(len(batch.tokens)))
    output = objective(params, batch, keys, objective.count(batch, keys), step)
    return output.loss, output


def forward(objective, params, batch, step=None):
    """The output of one pass over the whole batch. With a step, dropout is on."""
    return jax.device_get(jax.jit(partial(_one_pass, objective))(params, batch, step)[1])


def differentiate(objective, params, batch, train=True, **compiler_options):
    """That output, and the gradient of its loss."""
    gradient = jax.grad(partial(_one_pass, objective, step=0 if train else None), has_aux=True)
    return jax.device_get(jax.jit(gradient, compiler_options=compiler_options)(params, batch)[::-1])


def assert_close(tree, other, tolerance):
    """Every element agrees to `tolerance`, times its array's largest if that is over 1."""

    def check(path, ours, theirs):
        bound = tolerance * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, 0, bound, False, jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, tree, other)
