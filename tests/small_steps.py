"""Small objectives, batches and steps for the tests of the method and of training."""

import jax
import numpy as np

import rtd_jax
from rtd_jax.batch import Batch, Vocabulary
from rtd_jax.config import PretrainConfig
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.pair import RTD
from rtd_jax.objectives import catalog
from rtd_jax.recipes import freeze, update
from rtd_jax.specs import pair_spec
from rtd_jax.training.step import Feed, State, row_keys

CLS, PAD, SEP, UNK, MASK = SPECIALS = (0, 1, 2, 3, 4)
VOCABULARY = Vocabulary(200, PAD, CLS, SEP, MASK, SPECIALS)
MODERN = {"model.architecture": "modern", "generator.width": None}


def recipe(changes=None, name="smoke"):
    return update(freeze(rtd_jax.get_config(name), PretrainConfig), changes or {})


def make_objective(changes=None, name="smoke", vocabulary=VOCABULARY):
    config = recipe(changes, name)
    model = RTD(pair_spec(config, vocabulary.size), Compute.of(config.hardware))
    return catalog.make_objective(model, config.objective, vocabulary)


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
    return Feed(batch, rows, np.zeros_like(rows))


def bare_state(params):
    """A state with no optimizer, which is enough for gradients."""
    zero = np.zeros((), np.int32)
    return State(zero, np.array([1, 2], np.uint32), params, (), zero, zero)


def differentiate(objective, params, batch, train=True):
    """The outcome of one pass over the whole batch, and the gradient of its loss."""

    def loss(params, batch):
        keys = row_keys(jax.random.key(0), np.arange(len(batch.tokens)))
        outcome = objective(params, batch, keys, objective.count(batch, keys), 0 if train else None)
        return outcome.loss, outcome

    gradients, outcome = jax.jit(jax.grad(loss, has_aux=True))(params, batch)
    return jax.device_get((outcome, gradients))


def assert_close(tree, other, tolerance):
    """Every element agrees to `tolerance`, times its array's largest if that is over 1."""

    def check(path, ours, theirs):
        bound = tolerance * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, 0, bound, False, jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, tree, other)
