"""The learning-rate schedule, and the direction in which each optimizer moves the weights."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map
from jax import Array

from rtd_jax.config.settings import OptimizerConfig

Path = tuple[Any, ...]  # the names that lead to a parameter


class Schedule(NamedTuple):
    """A linear warm-up times a linear decay to zero.

    It is an input of the step, so a run can be timed and then sized without compiling again.
    """

    peak: Any
    warmup_steps: Any
    decay_steps: Any
    steps: Any

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> "Schedule":
        """The decay starts at step 0, as in ELECTRA's code, or under "wsd" takes the last part."""
        warmup = steps // 10 if config.warmup_steps is None else config.warmup_steps
        decay_share = config.decay_share if config.schedule == "wsd" else 1.0
        return cls(config.learning_rate, warmup, max(steps, 1) * decay_share, steps)

    def rate(self, step: Array | int) -> Array:
        """The warm-up counts from 1, since an update at rate zero would be wasted."""
        warmup = jnp.minimum(1, (step + 1) / jnp.maximum(self.warmup_steps, 1))
        return self.peak * warmup * jnp.minimum(1, (self.steps - step) / self.decay_steps)


def direction(
    config: OptimizerConfig, groups: Mapping[str, OptimizerConfig] | None = None
) -> optax.GradientTransformation:
    """Turns gradients into the update at rate 1.

    The step applies the rate, so the schedule follows the step number even past skipped updates.
    `groups` names top-level parts of the parameters that have their own settings, and are clipped
    alone. All follow one schedule.
    """
    if groups:
        rules = {"rest": direction(config)} | {
            name: optax.chain(direction(own), optax.scale(own.learning_rate / config.learning_rate))
            for name, own in groups.items()
        }
        return optax.partition(
            rules, _by_path(lambda path: path[0] if path[0] in groups else "rest")
        )
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    rule = {
        "paper_adam": _paper_adam(config),
        "adamw": adam,
        "muon": optax.partition({"muon": _muon(), "adam": adam}, _by_path(_muon_or_adam)),
    }[config.name]
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        rule,
        optax.add_decayed_weights(config.weight_decay, _by_path(_is_decayed)),
        optax.stateless(lambda updates, _: _scaled_by_place(updates, config)),
    )


def _paper_adam(config: OptimizerConfig) -> optax.GradientTransformation:
    """Adam without bias correction, which is what trained BERT and ELECTRA."""

    def init(params: Any) -> Any:
        return {"mu": optax.tree.zeros_like(params), "nu": optax.tree.zeros_like(params)}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state["mu"], config.beta1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], config.beta2, 2)
        updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + config.epsilon), mu, nu)
        return updates, {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init, update)


def _muon() -> optax.GradientTransformation:
    """Muon, scaled to the size of an Adam update (0.2) so that one learning rate serves both.

    Matrices of one shape are treated as a batch. optax's Muon takes each alone, which on a GPU
    means thousands of small kernels.
    """

    def orthogonalise(updates: Any, _: Any) -> Any:
        leaves, tree = jax.tree.flatten(updates)
        alike = defaultdict(list)
        for index, leaf in enumerate(leaves):
            alike[leaf.shape].append(index)
        for shape, indices in alike.items():
            batch = _newton_schulz(jnp.stack([leaves[index] for index in indices]))
            for index, matrix in zip(indices, jnp.unstack(batch), strict=True):
                leaves[index] = 0.2 * max(shape) ** 0.5 * matrix
        return jax.tree.unflatten(tree, leaves)

    return optax.chain(optax.trace(0.95, nesterov=True), optax.stateless(orthogonalise))


def _newton_schulz(matrices: Array) -> Array:
    """Brings the singular values of each matrix near to 1, by five steps of Muon's polynomial."""
    if matrices.shape[1] > matrices.shape[2]:
        return _newton_schulz(matrices.mT).mT
    x = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = (3.4445 * jnp.eye(x.shape[1]) - 4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def _by_path(label: Callable[[Path], Any]) -> Callable[[Any], Any]:
    return lambda params: path_aware_map(lambda path, _: label(path), params)


def _block_of(path: Path) -> int | None:
    match = re.search(r"block_(\d+)", "/".join(path))
    return int(match[1]) if match else None


def _muon_or_adam(path: Path) -> str:
    return "muon" if path[-1] == "kernel" and _block_of(path) is not None else "adam"


def _is_decayed(path: Path) -> bool:
    return path[-1] not in ("bias", "scale")


def _scaled_by_place(updates: Any, config: OptimizerConfig) -> Any:
    """The head moves at the full rate, and each layer below at `layer_decay` times that above."""
    if config.layer_decay == config.token_rate_factor == 1:
        return updates
    layers = 1 + max(_block_of(path) or 0 for path in flatten_dict(updates))

    def depth(path: Path) -> int:
        if (block := _block_of(path)) is not None:
            return layers - block
        return layers + 1 if re.search("embeddings|projection", "/".join(path)) else 0

    def scaled(path: Path, part: Any) -> Any:
        factor = config.token_rate_factor if path[-1] == "tokens" else 1
        return optax.tree.scale(factor * config.layer_decay ** depth(path), part)

    return path_aware_map(scaled, updates)
