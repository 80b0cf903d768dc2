import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_steps import small_spec

from rtd_jax.data.pieces import IGNORED, Piece, lay_out, pack
from rtd_jax.inference.forward import Forward
from rtd_jax.models.bert import Electra
from rtd_jax.models.network import Network


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_places_every_piece_once_and_wastes_under_half(lengths):
    rows = pack(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    fills = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(fill <= 20 for fill in fills)
    assert len(fills) < 2 or fills[0] + fills[1] > 20


def test_a_piece_longer_than_a_row_is_refused():
    with pytest.raises(ValueError, match="9 tokens"):
        pack([3, 9], 8)


def test_pieces_lie_side_by_side_and_padding_expects_nothing():
    first = Piece([5, 6], [0, 1], np.array([3, 4]))
    second = Piece([7], [0], np.array([0]))
    batch = lay_out([[first, second]], (2, 4))
    assert batch.tokens[0, :3].tolist() == [5, 6, 7]
    assert batch.segments.tolist() == [[1, 1, 2, 0], [0, 0, 0, 0]]
    assert batch.types.tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]
    assert batch.targets.tolist() == [[3, 4, 0, IGNORED], [IGNORED] * 4]


def test_packed_outputs_equal_those_of_each_piece_alone():
    spec = small_spec(Electra, max_positions=40, head="question_answering")
    network, random = Network(spec), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.ones((1, 4), int))["params"]
    params = jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f4"), shapes)
    lengths = random.integers(1, 41, 90)
    pieces = [Piece(random.integers(0, 50, n), random.integers(0, 2, n)) for n in lengths]

    forward = Forward(spec, params)
    alone = lay_out([[piece] for piece in pieces], (len(pieces), 40))
    expected = np.asarray(jax.jit(network.apply)({"params": params}, *alone[:3]))
    for output, row, length in zip(forward(pieces), expected, lengths, strict=True):
        np.testing.assert_allclose(output, row[:length], atol=1e-4)
    assert forward([]) == []
