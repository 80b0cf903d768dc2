"""Shares a state out among the hosts, so that each writes its own part of a checkpoint.

A part holds blocks of arrays. A block's name is its array's, then `@` and where the block starts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

Arrays = dict[str, Any]  # nested


def leaf_name(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def own_part(state: Any) -> Arrays:
    """NumPy copies of what this host is to write. A lone host has all arrays, whole.

    A block that several hosts hold goes to the one with the least so far. Nothing is sent.
    """
    leaves = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    if jax.process_count() == 1:
        return unflatten_dict({name: np.array(leaf) for name, leaf in leaves.items()})
    part: dict[tuple[str, ...], np.ndarray] = {}
    loads: Counter[int] = Counter()
    for (*folders, last), leaf in leaves.items():
        holders = defaultdict(set)
        for device, index in leaf.sharding.devices_indices_map(leaf.shape).items():
            holders[_start(index)].add(device.process_index)
        local = {_start(shard.index): shard.data for shard in leaf.addressable_shards}
        for start, hosts in sorted(holders.items()):
            writer = min(sorted(hosts), key=loads.__getitem__)
            loads[writer] += leaf.size // len(holders)
            if writer == jax.process_index() or not leaf.ndim:  # so that no part is empty
                # safetensors writes memory as it lies, and a device may keep any order of axes.
                block = np.array(local[start], order="C")
                part[(*folders, f"{last}@{'_'.join(map(str, start))}")] = block
    return unflatten_dict(part)


def joined(parts: Iterable[Arrays]) -> Arrays:
    """The whole arrays, from the parts of all hosts."""
    blocks = defaultdict(list)
    for part in parts:
        for (*folders, last), block in flatten_dict(part).items():
            name, _, start = last.rpartition("@")
            starts = [int(each) for each in start.split("_") if each]
            place = tuple(
                slice(at, at + size) for at, size in zip(starts, np.shape(block), strict=True)
            )
            blocks[(*folders, name)].append((place, np.asarray(block)))
    whole = {}
    while blocks:
        path, found = blocks.popitem()
        shape = [
            max(side.stop for side in axis) for axis in zip(*(x for x, _ in found), strict=True)
        ]
        whole[path] = np.empty(shape, found[0][1].dtype)
        for place, block in found:
            whole[path][place] = block
    return unflatten_dict(whole)


def _start(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(side.start or 0 for side in index)
