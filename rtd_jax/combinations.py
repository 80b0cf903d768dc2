"""Settings that are each valid, and make no sense together."""

from rtd_jax.config import GeneratorOptimizerConfig, PretrainConfig
from rtd_jax.errors import UserError


def require_sensible(config: PretrainConfig) -> None:
    """Refuses the first such combination, with the reason."""
    model, generator, objective = config.model, config.generator, config.objective
    kind, embeddings = f"generator.kind={generator.kind}", "generator.embeddings="
    sampling = {
        "objective.temperature": objective.temperature != 1,
        "objective.start_temperature": objective.start_temperature is not None,
        "objective.disallow_correct": objective.disallow_correct,
        "objective.sample_without_dropout": objective.sample_without_dropout,
    }
    correction = {"objective.correction_weight": objective.correction_weight > 0}
    optimizer = {"generator.optimizer.*": generator.optimizer != GeneratorOptimizerConfig()}
    gdes = {f"{embeddings}gdes": generator.embeddings == "gdes"}
    separate = {f"{embeddings}separate": generator.embeddings == "separate"}
    sizes = {
        f"generator.{name}": getattr(generator, name) not in (None, getattr(model, name))
        for name in ("layers", "width", "heads", "feed_forward_width", "max_positions")
    }

    if objective.name == "mlm":
        chosen = {kind: generator.kind != "trained"} | gdes | optimizer | sampling | correction
        _refuse("objective.name=mlm", chosen, "it trains one network, and samples nothing")
    if objective.name == "electric":
        chosen = {kind: generator.kind in ("tied", "frozen")}
        chosen["generator.output=linear"] = generator.output == "linear"
        _refuse("objective.name=electric", chosen, "its generator is a pair of one-way towers")
        chosen = sampling | {"objective.selection_rate=1": objective.selection_rate == 1}
        _refuse("objective.name=electric", chosen, "its loss relies on the noise being as stated")
    if generator.kind == "tied":
        _refuse(kind, sizes | gdes | separate | optimizer, "the two networks are one")
    if generator.kind in ("uniform", "frozen"):
        _refuse(kind, gdes | optimizer, "such a generator is not trained")
    if generator.kind == "uniform":
        chosen = {key: on for key, on in sampling.items() if "temperature" in key}
        _refuse(kind, chosen, "uniform samples are the same at any temperature")


def _refuse(setting: str, others: dict[str, bool], reason: str) -> None:
    if clashes := [name for name, is_set in others.items() if is_set]:
        raise UserError(
            f"{setting} does not go with {' or '.join(clashes)}: {reason}. "
            "`docs/configuration.md` has the defaults to go back to."
        )
