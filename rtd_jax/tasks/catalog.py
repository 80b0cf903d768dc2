"""The tasks by name, and the settings that suit each."""

from rtd_jax.config.parsing import update
from rtd_jax.config.settings import FinetuneConfig, OptimizerConfig
from rtd_jax.errors import UserError, suggest
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel
from rtd_jax.tasks.classification import Classification
from rtd_jax.tasks.glue import GLUE, GLUE_SETTINGS
from rtd_jax.tasks.question_answering import QuestionAnswering
from rtd_jax.tasks.regression import Regression
from rtd_jax.tasks.tagging import Tagging
from rtd_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "tagging": Tagging,
    "qa": QuestionAnswering,
    **{name: Classification if glue.labels else Regression for name, glue in GLUE.items()},
}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"There is no task {name!r}. {suggest(name.lower(), TASKS)}")
    return TASKS[name]


def default_config(name: str, network: NetworkSpec) -> FinetuneConfig:
    """The ELECTRA paper's settings for the task, and for the nearest of its three model sizes."""
    rate, layer_decay = (
        (3e-4, 0.8) if network.width < 512 else (1e-4, 0.8) if network.width < 1024 else (5e-5, 0.9)
    )
    # Adam keeps its bias correction, unlike the paper's: short runs are unsteady without it.
    optimizer = OptimizerConfig("adamw", rate, weight_decay=0.0, layer_decay=layer_decay)
    config = FinetuneConfig(optimizer=optimizer)
    config = update(config, task_class(name).defaults | GLUE_SETTINGS.get(name, {}))
    length = min(config.train.sequence_length, network.max_positions)
    return update(config, {"train.sequence_length": length})


def task_name(model: StoredModel) -> str | None:
    """The task that a model was trained for, or else the first that has its kind of head."""
    spec, stored = model.network.spec, model.metadata.task
    head = spec.head, spec.problem_type
    fitting = [name for name, task in TASKS.items() if (task.head, task.problem_type) == head]
    if stored and stored.name in fitting:
        return stored.name
    return fitting[0] if fitting and spec.head != "none" else None
