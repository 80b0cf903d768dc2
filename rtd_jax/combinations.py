"""Settings that are each valid, and make no sense together."""

from dataclasses import asdict

from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.recipes import flatten

_DEFAULTS = dict(flatten(asdict(PretrainConfig())))
_OPTIMIZER = [key for key in _DEFAULTS if key.startswith("generator.optimizer.")]
_TEMPERATURES = ["objective.temperature", "objective.start_temperature"]
_SAMPLING = [*_TEMPERATURES, "objective.disallow_correct", "objective.sample_without_dropout"]
_SIZES = ("layers", "width", "heads", "feed_forward_width", "max_positions")


def require_sensible(config: PretrainConfig) -> None:
    """Refuses the first such combination, with the reason and the remedy."""
    model, generator, objective = config.model, config.generator, config.objective
    values = dict(flatten(asdict(config)))

    def refuse(setting: str, keys: list[str], reason: str) -> None:
        if clashes := [key for key in keys if values[key] != _DEFAULTS[key]]:
            found = " or ".join(f"{key}={values[key]}" for key in clashes)
            remedy = " ".join(f"--set {key}={_DEFAULTS[key]}" for key in clashes)
            raise UserError(
                f"{setting}={values[setting]} does not go with {found}: {reason}. Use {remedy}"
            )

    if objective.name == "mlm":
        keys = ["generator.kind", "generator.embeddings", "generator.output", *_OPTIMIZER]
        keys += [*_SAMPLING, "objective.correction_weight"]
        refuse("objective.name", keys, "it trains one network, and samples nothing")
    if objective.name == "electric":
        keys = ["generator.output", "objective.mask_share"]
        keys += ["generator.kind"] * (generator.kind != "uniform")
        refuse("objective.name", keys, "its generator is two towers that read the clean text")
        keys = _SAMPLING + ["objective.selection"] * (objective.selection != "coin")
        keys += ["objective.selection_rate"] * (objective.selection_rate == 1)
        refuse("objective.name", keys, "its loss relies on the noise being exactly as stated")
    if generator.kind == "tied":
        keys = [f"generator.{n}" for n in _SIZES if getattr(generator, n) != getattr(model, n)]
        refuse(
            "generator.kind", [*keys, "generator.embeddings", *_OPTIMIZER], "both are one network"
        )
    if generator.kind == "frozen":
        keys = _OPTIMIZER + ["generator.embeddings"] * (generator.embeddings == "gdes")
        refuse("generator.kind", keys, "such a generator is not trained")
    if generator.kind == "uniform":
        keys = ["generator.embeddings", "generator.output", *_OPTIMIZER, *_TEMPERATURES]
        refuse("generator.kind", keys, "it has no weights, and finds all tokens equally likely")

    if objective.selection != "spans":
        refuse("objective.selection", ["objective.span_words"], "that is for spans")
    if objective.start_temperature is None:
        refuse("objective.start_temperature", ["objective.temperature_steps"], "nothing falls")
    if config.optimizer.schedule != "wsd":
        refuse("optimizer.schedule", ["optimizer.decay_share"], "that is for wsd")
