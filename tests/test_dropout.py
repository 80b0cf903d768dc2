from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from small_steps import (
    MODERN,
    bare_state,
    gradients_of,
    large_params,
    make_batch,
    make_feed,
    make_objective,
)

from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.nn.randomness import Dropout
from rtd_jax.training.step import TrainStep, row_keys

SIZE = 2**17


def kept(step=0, rows=(0,), place=(1, 0), rate=0.1):
    """The masks that training would draw. A device differs from another only in its rows."""
    keys = row_keys(jax.random.fold_in(jax.random.key(0), step), jnp.array(rows))
    dropout = Dropout.from_key(keys, len(rows)).at(place[0]).at(place[1])
    return np.asarray(dropout(jnp.ones((len(rows), SIZE)), rate)) != 0


def correlations(pairs):
    """Standard normal if the masks of each pair are independent."""
    return np.array([np.corrcoef(a, b)[0, 1] * np.sqrt(len(a)) for a, b in pairs])


def assert_standard_normal(scores):
    assert np.abs(scores).max() < 4.5
    assert stats.kstest(scores, "norm").pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_the_share_dropped_varies_around_the_rate_as_coins_would(rate):
    dropped = (~kept(rows=range(64), rate=rate)).sum(1)
    assert_standard_normal((dropped - SIZE * rate) / np.sqrt(SIZE * rate * (1 - rate)))


def test_what_is_kept_is_scaled_up():
    values = Dropout.from_key(jax.random.key(0), 2)(jnp.ones((2, 4, 50)), 0.2)
    assert set(np.unique(values)) == {0, 1.25}


@pytest.mark.parametrize("across", ["rows", "devices", "layers", "places", "steps"])
def test_masks_are_independent(across):
    masks = {
        "rows": lambda n: kept(rows=[n]),
        "devices": lambda n: kept(rows=[16 * n]),
        "layers": lambda n: kept(place=(n, 0)),
        "places": lambda n: kept(place=divmod(n, 3)),
        "steps": lambda n: kept(step=n),
    }[across]
    assert_standard_normal(correlations(combinations([masks(n)[0] for n in range(12)], 2)))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_along_any_axis_are_independent(rate):
    lags = [1, 2, 3, 5, 7, *(2**n for n in range(2, 17)), 768, 3072]
    masks = kept(rows=range(8), rate=rate)
    assert_standard_normal(correlations((m[lag:], m[:-lag]) for m in masks for lag in lags))


@pytest.mark.parametrize("changes", [{}, MODERN])
@pytest.mark.slow
def test_every_place_in_a_step_has_a_source_of_its_own(changes, monkeypatch):
    seeds, draw = [], Dropout.__call__

    def recording(self, x, rate):
        jax.debug.callback(lambda rows: seeds.extend(map(tuple, rows.tolist())), self.seeds)
        return draw(self, x, rate)

    monkeypatch.setattr(Dropout, "__call__", recording)
    # Blocks are traced once for each spec, so this one must be like no other test's.
    objective = make_objective(
        {"model.layers": 2, "model.dropout": 0.123, "model.attention_dropout": None} | changes
    )
    gradients = gradients_of(TrainStep(objective, OptimizerConfig(), microbatches=2))
    state, feed = bare_state(large_params(objective)), make_feed(make_batch([[9], [9]]))
    for step in range(2):
        jax.block_until_ready(gradients(state._replace(step=np.int32(step)), feed))
    jax.effects_barrier()
    # Steps × rows × networks × (the embeddings, and three places in each of two layers).
    assert len(seeds) == len(set(seeds)) == 2 * 2 * 2 * 7
