"""The arrays of one checkpoint, written and read by Orbax.

Given global arrays, each host writes its own shards and reads only those that its devices hold.
Orbax reaches a disk or Cloud Storage itself. Any other store is served through its mirror.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from rtd_jax.storage.folder import Folder, plainly_named

Name = tuple[str, ...]  # the keys that lead to an array
Arrays = dict[Name, Any]

_SECONDS_TO_SAVE = 3600


def by_name(tree: Any) -> Arrays:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def is_within_reach(folder: Folder) -> bool:
    """Whether Orbax can write there. It takes some marks in a name for a pattern or a query."""
    return not folder.remote or bool(re.fullmatch(r"gs://[^][*?#;]+", folder.location))


def start_writing(folder: Folder, arrays: Arrays) -> Callable[[], None]:
    """Copies the arrays from the devices, and gives a function that waits until they are written.

    Every host must call both.
    """
    import orbax.checkpoint as ocp  # here, since it takes seconds to import

    with ExitStack() as stack:
        folder.drop_mirror()  # what a killed run left there
        place = folder.location
        if not (folder.remote and is_within_reach(folder)):
            folder.path.parent.mkdir(parents=True, exist_ok=True)
            place = str(stack.enter_context(plainly_named(folder.path.parent)) / folder.path.name)
        # It writes in place, since a mounted bucket cannot rename a folder. Our manifest commits.
        in_place = ocp.path.atomicity.CommitFileTemporaryPath
        writer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(), _SECONDS_TO_SAVE, temporary_path_class=in_place
        )
        writer.save(place, unflatten_dict(arrays))
        held = stack.pop_all()

    def finish() -> None:
        with held:
            writer.close()
        if not is_within_reach(folder):
            folder.push_all()
            folder.drop_mirror()

    return finish


def read_arrays(folder: Folder, version: int, choose: Callable[[Arrays], Arrays]) -> Arrays:
    """`choose` is given the stored shapes, and says which arrays to read and with what sharding.

    With a sharding of None, an array comes whole, in NumPy.
    """
    if version == 2:
        whole = _joined_blocks(folder.pull_all())
        return {name: _placed(whole[name], sharding) for name, sharding in choose(whole).items()}

    import orbax.checkpoint as ocp

    index = jax.process_index()  # no host waits for another
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    reader = ocp.Checkpointer(handler, multiprocessing_options=alone)
    with reader, _readable(folder, version) as place:
        stored = flatten_dict(reader.metadata(place).item_metadata.tree)
        ways = {
            name: ocp.ArrayRestoreArgs(sharding=sharding, global_shape=stored[name].shape)
            if sharding
            else ocp.RestoreArgs(np.ndarray)
            for name, sharding in choose(stored).items()
        }
        wanted = unflatten_dict(dict.fromkeys(ways, 0))
        request = ocp.args.PyTreeRestore(wanted, unflatten_dict(ways), partial_restore=True)
        return flatten_dict(reader.restore(place, request))


@contextmanager
def _readable(folder: Folder, version: int) -> Iterator[str]:
    """A local folder is shown through links, so that Orbax never sees a user's path.

    Format 1 has no top-level index if it was written under a path with `[`. The index of its one
    process serves as well.
    """
    if folder.remote and is_within_reach(folder) and version > 1:
        yield folder.location
        return
    parts = list(folder.pull_all().iterdir())
    if version == 1 and not (folder.path / "manifest.ocdbt").exists():
        parts += (folder.path / "ocdbt.process_0").iterdir()
    with tempfile.TemporaryDirectory(prefix="rtd-") as view:
        for name, part in {part.name: part for part in parts}.items():
            Path(view, name).symlink_to(part)
        yield view


def _joined_blocks(path: Path) -> Arrays:
    """In format 2 each host wrote blocks, named by their array, then `@` and where they start."""
    blocks = defaultdict(list)
    for file in path.glob("host-*/blocks.safetensors"):
        for key, block in safetensors.numpy.load_file(file).items():
            name, _, start = key.rpartition("@")
            starts = np.array([int(each) for each in start.split("_") if each], int)
            blocks[tuple(name.split("/"))].append((starts, starts + block.shape, block))
    whole = {}
    while blocks:
        path_in_state, found = blocks.popitem()
        shape = np.max([stops for _, stops, _ in found], axis=0).astype(int)
        whole[path_in_state] = array = np.empty(shape, found[0][2].dtype)
        for starts, stops, block in found:
            array[tuple(map(slice, starts, stops))] = block
    return whole


def _placed(array: np.ndarray, sharding: Any) -> Any:
    if sharding is None:
        return array
    return jax.make_array_from_callback(array.shape, sharding, lambda part: np.array(array[part]))
