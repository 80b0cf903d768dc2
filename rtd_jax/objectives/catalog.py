"""The pre-training objectives by name."""

from rtd_jax.batch import Vocabulary
from rtd_jax.config import ObjectiveConfig
from rtd_jax.nn.pair import RTD
from rtd_jax.objectives.electric import Electric
from rtd_jax.objectives.mlm import MaskedLanguageModelling
from rtd_jax.objectives.pretext import Pretext
from rtd_jax.objectives.rtd import ReplacedTokenDetection


def make_objective(model: RTD, config: ObjectiveConfig, vocabulary: Vocabulary) -> Pretext:
    match config.name:
        case "rtd":
            return ReplacedTokenDetection(model, config, vocabulary)
        case "mlm":
            return MaskedLanguageModelling(model, config, vocabulary)
        case "electric":
            return Electric(model, config, vocabulary)
