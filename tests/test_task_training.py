"""The batches, the loss and the starting weights of fine-tuning."""

from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from small_steps import small_spec
from task_files import bare_task

from rtd_jax.data.pieces import IGNORED, Piece, lay_out
from rtd_jax.models.catalog import FAMILIES
from rtd_jax.models.network import Network
from rtd_jax.models.stored import TrainedNetwork
from rtd_jax.nn.attention.mask import piece_starts
from rtd_jax.nn.layers import gather
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.catalog import TASKS, default_config
from rtd_jax.training.optimizer import direction

SPEC = small_spec(layers=2)


def head_for(task, labels=("a", "b")):
    return bare_task(task, 8, labels=labels).head


def with_head(spec, name, labels=("a", "b")):
    return head_for(name, labels).on(spec) if name in TASKS else spec.with_head(name)


def numbered(lengths, first=0):
    return [Piece(np.full(n, first + i), np.zeros(n, int)) for i, n in enumerate(lengths)]


def members(batch):
    return Counter(batch.tokens[batch.segments > 0].tolist())


@given(st.lists(st.integers(2, 50), min_size=1, max_size=90), st.integers(1, 20))
def test_an_epoch_has_every_piece_once_and_whole_in_batches_of_even_size(lengths, batch_size):
    batches = TaskBatches.of_pieces([numbered(lengths)], batch_size, max_length=50)
    steps = batches.steps_per_epoch
    epoch = [members(batches.batch(0, steps + turn, batches.rows)) for turn in range(steps)]
    assert sum(epoch, Counter()) == dict(enumerate(lengths))
    assert batches.row_length <= 50
    assert max(map(len, epoch)) <= min(batch_size, min(map(len, epoch)) + 1)


def test_a_batch_depends_on_the_seed_and_the_step_alone_and_has_little_padding():
    pieces = numbered(np.random.default_rng(0).geometric(1 / 25, 3200).clip(3, 128))
    first, second = (TaskBatches.of_pieces([pieces], 32, max_length=512) for _ in range(2))
    batch = first.batch(0, 105, first.rows)
    second.batch(1, 7, second.rows)
    spread_out = second.batch(0, 105, second.rows + 3)
    np.testing.assert_array_equal(spread_out.tokens[: first.rows], batch.tokens)
    for seed, step in [(1, 105), (0, 5), (0, 106)]:
        assert len(members(first.batch(seed, step, first.rows)) & members(batch)) < 5
    assert (batch.segments > 0).mean() > 0.8


def test_swapped_pairs_take_turns_from_epoch_to_epoch():
    batches = TaskBatches.of_pieces([numbered([3, 3]), numbered([3, 3], first=10)], 2, max_length=8)
    seen = [set(members(batches.batch(0, step, batches.rows))) for step in range(2)]
    assert seen == [{0, 11}, {10, 1}]


class GivenLogits:
    """A network whose output at each token is looked up by the token."""

    def __init__(self, table):
        self.table = table

    def bind(self, _):
        return self

    def __call__(self, tokens, *_):
        return jax.numpy.asarray(self.table)[tokens]

    def of_pieces(self, batch, slots, _):
        return gather(self(batch.tokens), piece_starts(batch.segments, slots))


_ = IGNORED
LOGITS = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
BY_CLASS = -log_softmax(LOGITS, axis=1)
FIRST, SECOND = -log_softmax(LOGITS[[0, 2, 3]], axis=0), -log_softmax(LOGITS[[4, 5]], axis=0)


@pytest.mark.parametrize(
    ("head", "targets", "losses"),
    [
        ("classification", [1, _, _, _, 0, _, _], BY_CLASS[[0, 4], [1, 0]]),
        ("tagging", [_, 1, 0, _, _, 1, _], BY_CLASS[[1, 2, 5], [1, 0, 1]]),
        ("regression", [-1.0, _, _, _, 0.5, _, _], (LOGITS[[0, 4], 0] - [-1, 0.5]) ** 2),
        (
            "qa",
            [[0, 0], [_, _], [1, 0], [0, 1], [1, 1], [0, 0], [_, _]],
            [FIRST[1, 0], FIRST[2, 1], *SECOND[0]],
        ),
    ],
)
def test_the_loss_of_packed_pieces_is_the_mean_of_their_own(head, targets, losses):
    table = LOGITS[:, :1] if head == "regression" else LOGITS
    parts = np.arange(4), np.arange(4, 7)
    per_piece, targets = TASKS[head].head.per_piece, np.array(targets)
    pieces = [Piece(x, 0 * x, targets[x[:1] if per_piece else x]) for x in parts]
    batch = lay_out([pieces], (2, 9), 3 if per_piece else None)
    objective = head_for(head).objective(GivenLogits(table), None)

    @jax.jit
    def run(batch):
        return objective({}, batch, None, objective.count(batch, None), None)

    outcome, expected = run(batch), pytest.approx(np.mean(losses), rel=1e-5)
    assert float(outcome.loss) == expected
    assert objective.summarize(outcome.sums)["loss"] == expected


def test_by_default_each_layer_learns_at_four_fifths_of_the_rate_above():
    objective = head_for("regression").objective(Network(with_head(SPEC, "regression")), None)
    shapes = jax.eval_shape(objective.init, jax.random.key(0))
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    rule = direction(default_config("stsb", SPEC).optimizer)
    updates = jax.jit(lambda ones: rule.update(ones, rule.init(ones), ones)[0])(ones)
    blocks = updates["encoder"]
    layers = [updates["head"], blocks["block_1"], blocks["block_0"], updates["embeddings"]]
    for layer, rate in zip(layers, [1, 0.8, 0.64, 0.512], strict=True):
        for leaf in jax.tree.leaves(layer):
            np.testing.assert_allclose(leaf, rate, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "old", "new", "kept"),
    [
        ("bert", "mlm", "classification", {"dense": "the pooler"}),
        ("bert", "mlm", "tagging", {}),
        ("bert", "classification", "regression", {"dense": "dense"}),
        ("bert", "regression", "regression", {"dense": "dense"}),
        ("electra", "rtd", "classification", {}),
        ("modernbert", "mlm", "tagging", {"dense": "dense", "norm": "norm"}),
        ("modernbert", "rtd", "classification", {}),
    ],
)
def test_a_new_head_keeps_the_layers_that_transformers_would(family, old, new, kept):
    params = {"embeddings": "tables", "encoder": "blocks"}
    params |= {"head": {name: name for name in ("dense", "norm", "output")}}
    params |= {"pooler": "the pooler"} if (family, old) == ("bert", "mlm") else {}
    source = TrainedNetwork(with_head(small_spec(FAMILIES[family]), old), params)
    weights = head_for(new).starting_weights(source, [])
    assert weights == {"embeddings": "tables", "encoder": "blocks", "head": kept}


def test_a_head_for_the_same_labels_is_kept_in_their_new_order():
    spec = with_head(SPEC, "tagging", ("O", "B", "I"))
    params = {"embeddings": {}, "encoder": {}, "head": {"output": {"bias": np.array([7, 8, 9])}}}
    same, other = (head_for("tagging", labels) for labels in ("BIO", "ABC"))
    head = same.starting_weights(TrainedNetwork(spec, params), [])["head"]
    assert head["output"]["bias"].tolist() == [8, 9, 7]
    assert other.starting_weights(TrainedNetwork(spec, params), [])["head"] == {}
