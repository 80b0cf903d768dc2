import math

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score
from small_steps import (
    MODERN,
    PAD,
    SEP,
    VOCABULARY,
    assert_close,
    differentiate,
    forward,
    large_params,
    make_batch,
    make_objective,
    uneven_batch,
)

import rtd_jax
from rtd_jax.objectives.evaluation import Evaluation, auc
from rtd_jax.objectives.health import COLLAPSED, STALLED, diagnose
from rtd_jax.training.parallel import DeviceLayout

pytestmark = pytest.mark.slow

HANDBOOK = {"model.layers": 1, "model.width": 32, "generator.layers": 1}


def always_sampling(objective, token):
    params = large_params(objective)
    params["generator"]["head"]["bias"][token] = 1e4
    return params


def test_the_worked_example_with_a_sum_and_with_a_mean():
    original = np.array([[0.92, 0.34, 0.88, 0.95, 0.91]])
    arguments = (
        np.log([[[0.18, 0.82]]]),
        np.array([[0]]),
        np.array([[True]]),
        -special.logit(original),
        np.array([[False, True, False, False, False]]),
        np.ones((1, 5), bool),
    )
    with jax.enable_x64(True):
        summed = [round(float(x), 6) for x in rtd_jax.rtd_loss(*arguments, reduction="sum")]
        assert summed == [40.331518, 1.714798, 0.772334]
        assert round(float(rtd_jax.rtd_loss(*arguments).total), 6) == 9.438142


@pytest.mark.parametrize(
    ("name", "changes"), [("smoke", {"objective.correction_weight": 0.5}), ("handbook", HANDBOOK)]
)
def test_the_loss_is_what_numpy_makes_of_the_steps(name, changes):
    objective, batch = make_objective(changes, name), uneven_batch(16)
    params = large_params(objective)
    loss, _, steps = forward(objective, params, batch)
    model, selected, real = (
        objective.model.bind({"params": params}),
        steps.masked.selected,
        batch.segments > 0,
    )

    def surprise(logits):
        logs = special.log_softmax(np.float64(logits)[..., : VOCABULARY.size], -1)
        return -np.take_along_axis(logs, batch.tokens[..., None], -1)[selected].sum()

    @jax.jit
    def every_position():
        hidden = model.discriminator.encode(steps.shown, *batch[1:3])
        corrections = name == "smoke" and model.discriminator.correct(hidden).logits()
        guesses = model.generator(steps.masked.tokens, *batch[1:3])
        return guesses, model.discriminator.detect(hidden), corrections

    guesses, logits, corrections = every_position()
    chance = special.expit(np.float64(logits))
    detection = -np.log(np.where(steps.shown != batch.tokens, chance, 1 - chance))[real].sum()
    if name == "handbook":
        assert selected.sum(1).max() > 3  # more than one chunk of slots is in use
        expected = (surprise(guesses) + 50 * detection) / 16
    else:
        expected = (surprise(guesses) + 0.5 * surprise(corrections)) / selected.sum()
        expected += 50 * detection / real.sum()
    assert loss == pytest.approx(expected, rel=1e-5)
    assert (steps.shown == batch.tokens)[~selected].all()


@pytest.mark.parametrize(("name", "changes"), [("smoke", MODERN), ("handbook", HANDBOOK)])
def test_rows_with_nothing_to_mask_add_nothing_to_the_generator(name, changes):
    objective = make_objective(changes, name)
    params, batch = large_params(objective), make_batch([[46], [0], []], length=48)
    outcome, gradients = differentiate(objective, params, batch)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((outcome.loss, gradients)))
    used, losses = outcome.intermediates.masked.used, outcome.intermediates.generator.outputs.losses
    assert used[0].any() and not used[1:].any()
    assert outcome.sums["generator_loss"] == pytest.approx(losses[0][used[0]].sum())

    outcome, gradients = differentiate(objective, params, make_batch([[], [], []], length=48))
    assert outcome.loss == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("disallow", [False, True])
def test_a_generator_that_is_always_right_replaces_nothing_unless_it_must(disallow):
    objective, batch = make_objective({"objective.disallow_correct": disallow}), uneven_batch(8)
    batch.tokens[batch.tokens > 4] = 77
    outcome = forward(objective, always_sampling(objective, 77), batch, step=0)
    steps = outcome.intermediates
    assert outcome.sums["right"] == steps.masked.selected.sum() > 0
    assert (steps.detection.replaced == (steps.masked.selected & disallow)).all()


@pytest.mark.parametrize("token", [PAD, SEP])
def test_sampling_a_special_token_changes_neither_attention_nor_weights(token):
    objective, batch = make_objective(), uneven_batch(8)
    params = always_sampling(objective, token)
    outcome = forward(objective, params, batch)
    steps, real = outcome.intermediates, batch.segments > 0
    assert (steps.shown[steps.masked.selected] == token).all()
    assert outcome.sums["discriminator_count"] == real.sum()
    assert outcome.sums["discriminator_loss"] == pytest.approx(steps.detection.losses[real].sum())

    # The same network, where an ordinary token has that token's embedding and takes its place.
    params["embeddings"]["tokens"][199] = params["embeddings"]["tokens"][token]
    ordinary = np.where(steps.masked.selected, 199, batch.tokens)
    assert 199 not in batch.tokens[~steps.masked.selected]
    discriminator = objective.model.bind({"params": params}).discriminator
    assert_close(
        steps.detection.logits, jax.jit(lambda: discriminator(ordinary, *batch[1:3]))(), 1e-5
    )


def test_rows_added_for_alignment_are_never_sampled():
    objective = make_objective()
    params = always_sampling(objective, slice(VOCABULARY.size, None))
    assert len(params["embeddings"]["tokens"]) == 256
    outcome = forward(objective, params, uneven_batch(8))
    assert outcome.intermediates.generator.outputs.samples.max() < VOCABULARY.size


def test_the_handbook_samples_with_dropout_off():
    objective, batch = make_objective(HANDBOOK, "handbook"), uneven_batch(16)
    training, evaluating = (
        forward(objective, large_params(objective), batch, step).intermediates for step in (0, None)
    )
    assert (training.shown == evaluating.shown).all()
    assert not np.allclose(
        training.generator.outputs.losses, evaluating.generator.outputs.losses, atol=1e-2
    )


@pytest.mark.parametrize("changes", [{}, MODERN])
def test_a_document_gives_the_same_outputs_packed_and_alone(changes):
    objective = make_objective({"model.layers": 2} | changes)
    model = objective.model.bind({"params": large_params(objective)})
    both = jax.jit(lambda *inputs: (model.generator(*inputs), model.discriminator(*inputs)))
    packed = make_batch([[5, 80, 9]], length=112)[:3]
    alone = [x[:, 7:89] for x in packed]  # longer than the modern local window
    assert_close([x[:, 7:89] for x in both(*packed)], list(both(*alone)), 1e-5)


@pytest.mark.parametrize(("changes", "platform"), [({}, "gpu"), (MODERN, "gpu"), (MODERN, "cpu")])
def test_bfloat16_computes_nearly_the_same_over_float32_weights_and_losses(changes, platform):
    results = []
    for dtype in ("float32", "bfloat16"):
        objective = make_objective(
            changes | {"hardware.dtype": dtype, "hardware.platform": platform}
        )
        outcome, gradients = differentiate(
            objective, always_sampling(objective, 9), uneven_batch(8)
        )
        assert outcome.intermediates.generator.guesses.states.dtype == (
            "float32" if platform == "cpu" else dtype
        )
        floats = jax.tree.leaves(
            (outcome.loss, outcome.sums, outcome.intermediates.detection.logits, gradients)
        )
        assert {leaf.dtype for leaf in floats} == {np.dtype("float32")}
        flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])
        results.append((outcome.sums["discriminator_loss"], flat))
    (loss, gradient), (low_loss, low_gradient) = results
    assert low_loss == pytest.approx(loss, rel=0.01)
    assert 0 < np.linalg.norm(low_gradient - gradient) < 0.05 * np.linalg.norm(gradient)


@pytest.mark.parametrize("seed", range(3))
def test_auc_is_scikit_learns_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(500) < 0.2
    scores = np.round(rng.normal(labels), 1)
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert math.isnan(auc(scores, np.zeros(500, bool)))


def test_a_discriminator_that_always_says_original_is_exposed():
    objective, batch = make_objective(), uneven_batch(16)
    params = large_params(objective)
    params["discriminator"]["head"]["output"] = {
        "kernel": np.zeros((32, 1)),
        "bias": np.array([-3.0]),
    }

    def take(numbers):
        return jax.tree.map(lambda x: x[numbers], batch)

    figures = Evaluation(objective, DeviceLayout("jit"), take, count=16, rows_per_device=8)(params)
    share = figures["share_replaced"]
    assert figures["discriminator_auc"] == figures["random_swap_auc"] == 0.5
    assert figures["recall"] == 0
    assert figures["constant_guess_loss"] == pytest.approx(special.entr([share, 1 - share]).sum())
    assert figures["discriminator_loss"] == pytest.approx(np.logaddexp(0, -3) + 3 * share)

    lines = [figures | {"step": n, "generator_loss": 1e4 / n} for n in range(100, 4000, 100)]
    assert diagnose(lines, warmup_steps=1000) == [COLLAPSED]
    assert diagnose(lines, warmup_steps=2000) == []

    # Learning only that special tokens are never replaced is no escape from the warning.
    text = 1 - np.isin(batch.tokens, (0, 2)).sum() / (batch.segments > 0).sum()
    loss = text * special.entr([share / text, 1 - share / text]).sum()
    assert loss < 0.95 * figures["constant_guess_loss"]
    assert diagnose([line | {"discriminator_loss": loss} for line in lines], 0) == [COLLAPSED]


@pytest.mark.parametrize(
    ("slope", "accuracy", "expected"), [(0, 0.05, [STALLED]), (1e-4, 0.05, []), (0, 0.5, [])]
)
def test_a_generator_is_stalled_if_it_is_both_poor_and_level(slope, accuracy, expected):
    fine = {"discriminator_loss": 0.2, "constant_guess_loss": 0.4, "recall": 0.3}
    fine |= {"share_replaced": 0.14, "share_special": 0.03}
    lines = [
        fine | {"step": n, "generator_loss": 7 - slope * n, "generator_accuracy": accuracy}
        for n in range(100, 4000, 100)
    ]
    assert diagnose(lines, warmup_steps=100) == expected
