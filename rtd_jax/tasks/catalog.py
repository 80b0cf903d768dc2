"""The tasks by name, and the settings that suit each."""

from dataclasses import replace

from rtd_jax.config import FinetuneConfig, OptimizerConfig
from rtd_jax.errors import UserError, suggest
from rtd_jax.recipes import update
from rtd_jax.specs import NetworkSpec
from rtd_jax.tasks.classification import Classification, Regression
from rtd_jax.tasks.glue import GLUE
from rtd_jax.tasks.spans import Spans
from rtd_jax.tasks.tagging import Tagging
from rtd_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "tagging": Tagging,
    "qa": Spans,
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
    changes = {
        "train.epochs": {"rte": 10, "stsb": 10, "qa": 2}.get(name, 3),
        "train.sequence_length": min(384 if name == "qa" else 128, network.max_positions),
        "data.swap_pairs": name in ("mrpc", "stsb"),
    }
    return update(replace(FinetuneConfig(), optimizer=optimizer), changes)
