"""The tasks by name, and the settings that suit each."""

from rtd_jax.config.parsing import update
from rtd_jax.config.settings import FinetuneConfig, OptimizerConfig
from rtd_jax.errors import UserError, suggest
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel
from rtd_jax.tasks.classification import Classification
from rtd_jax.tasks.embedding import Embedding
from rtd_jax.tasks.glue import GLUE, GLUE_SETTINGS
from rtd_jax.tasks.multilabel import Multilabel
from rtd_jax.tasks.question_answering import QuestionAnswering
from rtd_jax.tasks.regression import Regression
from rtd_jax.tasks.tagging import Tagging
from rtd_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "tagging": Tagging,
    "qa": QuestionAnswering,
    "embedding": Embedding,
    **{name: Classification if glue.labels else Regression for name, glue in GLUE.items()},
}
_LEAST_STEPS, _MOST_EPOCHS = 500, 50


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"There is no task {name!r}. {suggest(name.lower(), TASKS)}")
    return TASKS[name]


def default_config(name: str, network: NetworkSpec) -> FinetuneConfig:
    """The ELECTRA paper's settings, for the nearest of its three model sizes.

    Outside GLUE, the epochs and the learning rate are left for `sized`.
    """
    # Adam keeps its bias correction, unlike the paper's: short runs are unsteady without it.
    layer_decay = 0.8 if network.width < 1024 else 0.9
    optimizer = OptimizerConfig(
        "adamw", _paper_rate(network), weight_decay=0.0, layer_decay=layer_decay
    )
    left_open = dict.fromkeys(["train.epochs", "optimizer.learning_rate"])
    own = GLUE_SETTINGS.get(name, {}) if name in GLUE else left_open
    config = update(FinetuneConfig(optimizer=optimizer), task_class(name).defaults | own)
    length = min(config.train.sequence_length, network.max_positions)
    return update(config, {"train.sequence_length": length, "train.keep_best": True})


def sized(
    config: FinetuneConfig, task: Task, network: NetworkSpec, steps_per_epoch: int
) -> FinetuneConfig:
    """Fills in the epochs and the learning rate, where they are open.

    The paper's suit large sets. A small set needs more epochs, and a narrow model both more steps
    and, unless the run is long, a higher rate. Given epochs keep the paper's rate.
    """
    epochs, rate = config.train.epochs, _paper_rate(network)
    if epochs is None:
        ample_steps = 2000 if network.width <= 256 else _LEAST_STEPS
        epochs = max(
            task.least_epochs,
            min(-(-_LEAST_STEPS // steps_per_epoch), _MOST_EPOCHS),
            min(-(-ample_steps // steps_per_epoch), task.ample_epochs),
        )
        highest = 1e-3 * 128 / max(network.width, 128) * (network.width < 512)
        rate = max(rate, min(highest, 2.5 / (epochs * steps_per_epoch)))
        rate *= task.rate_factor if network.width <= 256 else 1
    rate = config.optimizer.learning_rate or float(f"{rate:.2g}")
    return update(config, {"train.epochs": epochs, "optimizer.learning_rate": rate})


def _paper_rate(network: NetworkSpec) -> float:
    return 3e-4 if network.width < 512 else 1e-4 if network.width < 1024 else 5e-5


def task_name(model: StoredModel) -> str | None:
    """The task that a model was trained for, or else the first that has its kind of head."""
    spec, stored = model.network.spec, model.metadata.task
    head = spec.head, spec.problem_type
    fitting = [name for name, task in TASKS.items() if (task.head, task.problem_type) == head]
    if stored and stored.name in fitting:
        return stored.name
    return fitting[0] if fitting and spec.head != "none" else None
