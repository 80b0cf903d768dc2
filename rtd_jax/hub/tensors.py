"""Moves weights between our tree of parameters and transformers' named tensors."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from rtd_jax.errors import UserError
from rtd_jax.hub.files import Tensors


class TensorLink(NamedTuple):
    """One parameter. Where it has several tensors, they are joined along their first axis."""

    path: str  # in our tree, with slashes
    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor
    spare_rows: int = 0  # that our copy has beyond theirs

    @property
    def transposed(self) -> bool:
        return self.path.endswith("/kernel")


Links = Iterator[TensorLink]


def dense_links(
    path: str, layers: str | list[str], inputs: int, outputs: int, *, bias: bool = True
) -> Links:
    layers = [layers] if isinstance(layers, str) else layers
    yield TensorLink(f"{path}/kernel", tuple(f"{x}.weight" for x in layers), (outputs, inputs))
    if bias:
        yield TensorLink(f"{path}/bias", tuple(f"{x}.bias" for x in layers), (outputs,))


def norm_links(path: str, layer: str, width: int, *, bias: bool = True) -> Links:
    yield TensorLink(f"{path}/scale", (f"{layer}.weight",), (width,))
    if bias:
        yield TensorLink(f"{path}/bias", (f"{layer}.bias",), (width,))


def to_tensors(params: dict[str, Any], links: Iterable[TensorLink], prefix: str = "") -> Tensors:
    flat, tensors = flatten_dict(params, sep="/"), {}
    for link in links:
        value = np.asarray(flat[link.path], np.float32)
        value = value.T if link.transposed else value[: len(value) - link.spare_rows]
        for name, part in zip(link.names, np.split(value, len(link.names)), strict=True):
            tensors[prefix + name] = np.ascontiguousarray(part)
    return tensors


def to_params(tensors: Tensors, links: Sequence[TensorLink]) -> dict[str, Any]:
    """Float32 parameters. Every tensor must be accounted for."""
    expected = {name for link in links for name in link.names}
    misfits = {"missing": expected - tensors.keys(), "unknown": tensors.keys() - expected}
    if problems := [f"{kind} tensors: {_some(names)}" for kind, names in misfits.items() if names]:
        raise UserError(
            f"The weights do not fit config.json. There are {'; and '.join(problems)}. "
            "Check that both come from one model, of a stock transformers class."
        )
    flat = {}
    for link in links:
        value = np.concatenate([_checked(link, name, tensors[name]) for name in link.names])
        if link.spare_rows:
            value = np.pad(value, [(0, link.spare_rows)] + [(0, 0)] * (value.ndim - 1))
        flat[link.path] = np.ascontiguousarray(value.T if link.transposed else value)
    return unflatten_dict(flat, sep="/")


def standard_names(stored: Tensors, prefix: str, tied: Mapping[str, str]) -> Tensors:
    """Each tensor once, under its present name and without the body's prefix.

    `tied` gives the original of each copy. A file may hold the copy, the original or both.
    """
    tensors: Tensors = {}
    stored_as: dict[str, str] = {}
    for stored_name, tensor in stored.items():
        name = stored_name.removeprefix(prefix)
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        name = tied.get(name, name)
        if name in tensors and not np.array_equal(tensors[name], tensor):
            raise UserError(
                f"{stored_name} and {stored_as[name]} differ, but must be one tensor. "
                "An output layer that is not tied to the token table is not supported."
            )
        tensors[name], stored_as[name] = tensor, stored_name
    return tensors


def _checked(link: TensorLink, name: str, tensor: np.ndarray) -> np.ndarray:
    if tensor.shape != link.shape:
        raise UserError(
            f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(link.shape)}. "
            "Check that both come from one model."
        )
    if "float" not in tensor.dtype.name:
        raise UserError(f"{name} holds {tensor.dtype} values. Use a model that is not quantized.")
    tensor = tensor.astype(np.float32, copy=False)
    if not np.isfinite(tensor).all():
        raise UserError(f"{name} holds NaN or infinity. Use another copy or an earlier checkpoint.")
    return tensor


def _some(names: set[str], shown: int = 6) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
