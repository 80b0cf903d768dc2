"""Checkpoints that are either whole and verified, or never used.

Orbax writes the arrays. It neither notices a flipped bit nor falls back to an older step, so a
manifest of checksums is written last, and only a checkpoint that matches its manifest counts.
While a step is being written or deleted, a marker `STEP.unfinished` says that it is not damaged.

Of several hosts, each writes its own part in `STEP/host-N`, and the first then writes the manifest.
A part is a safetensors file. Orbax writes a host's own arrays only on the first host, and its way
for several needs one folder that all of them share, which their mirrors of a bucket are not.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from rtd_jax.checkpoints.parts import joined, leaf_name
from rtd_jax.config.settings import CheckpointConfig
from rtd_jax.errors import Unreachable, UserError, may_pass
from rtd_jax.storage.folder import Folder, plainly_named, sha256

log = logging.getLogger(__name__)

FORMAT = 2  # which has parts. A lone host writes format 1
_MANIFEST = "manifest.json"
_UNFINISHED = ".unfinished"
_PART, _BLOCKS = "part.json", "blocks.safetensors"
_PART_SECONDS = 3600  # how long the first host waits for the others


class Checkpoints:
    """The `checkpoints/` folder of a workdir. Every host saves, and the primary one tidies."""

    def __init__(self, folder: Folder, keep: int = CheckpointConfig.keep) -> None:
        self.folder = folder
        self.keep = keep
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._verified: int | None = None  # the step that this host last fetched and checked

    def steps(self) -> list[int]:
        """The steps that were saved in full, oldest first. They may have been damaged since."""
        files = set(self.folder.files())
        names = {name for name, _, _ in (file.partition("/") for file in files) if name.isdigit()}
        return sorted(
            int(name)
            for name in names
            if f"{name}/{_MANIFEST}" in files or name + _UNFINISHED not in files
        )

    def latest_sound(self, *, tidy: bool) -> int | None:
        """The newest step that verifies. `tidy` sets newer ones aside and clears leftovers."""
        damaged: dict[int, str] = {}
        sound = None
        for step in reversed(self.steps()):
            if not (fault := self._fault(step)):
                sound = step
                break
            damaged[step] = fault
        if damaged and sound is None:
            faults = "; ".join(f"step {step}: {fault}" for step, fault in damaged.items())
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged ({faults}). Restore one from a "
                "copy, or remove that folder to train again from the start."
            )
        for step, fault in damaged.items():
            moved = f" It is set aside as {self._set_aside(step)}." if tidy else ""
            log.warning(f"Checkpoint {step} is damaged: {fault}.{moved} Using step {sound}.")
        if tidy:
            self._clear_unfinished()
        return sound

    def require_sound(self, step: int) -> None:
        if step not in (steps := self.steps()):
            kept = ", ".join(map(str, steps)) or "none"
            raise UserError(f"{self.folder} has no checkpoint {step}. It keeps: {kept}.")
        if step != self._verified and (fault := self._fault(step)):
            raise UserError(f"Checkpoint {step} in {self.folder} is damaged: {fault}.")

    def best(self, step: int) -> int | None:
        """The step that had scored best when this one was saved, in a run that keeps its best."""
        return self._manifest(step).get("best")

    def read(self, step: int) -> dict[str, Any]:
        """The stored arrays of a step that `latest_sound` gave, as nested dicts."""
        if self.folder.remote and step != self._verified and (fault := self._fault(step)):
            raise UserError(f"This host's copy of checkpoint {step} is damaged: {fault}.")
        try:
            path = self.folder.path / str(step)
            if hosts := self._manifest(step).get("hosts"):
                return joined(_read_blocks(path / f"host-{host}") for host in range(hosts))
            return _restore(path)
        except Exception as error:  # Orbax raises all kinds
            if may_pass(error):
                raise
            raise UserError(f"Cannot open checkpoint {step} in {self.folder}: {error}") from None

    def restore(self, step: int, shapes: Any) -> Any:
        """The state of a step as NumPy arrays, checked against and laid out like `shapes`."""
        stored = flatten_dict(self.read(step))

        def take(path: Any, shape: Any) -> np.ndarray:
            value = stored.get(leaf_name(path))
            if value is None or np.shape(value) != shape.shape:
                raise UserError(
                    f"Checkpoint {step} in {self.folder} is of another run: it has no "
                    f"{'/'.join(leaf_name(path))} of shape {shape.shape}."
                )
            return np.asarray(value, shape.dtype)

        return jax.tree.map_with_path(take, shapes)

    def save(
        self, step: int, state: Any, *, lasting: bool = False, best: int | None = None
    ) -> None:
        """Starts writing what `own_part` gave, in the background. Every host must call this.

        A lasting checkpoint says so itself, and so survives a resume with other settings.
        """
        self.wait()
        leaves = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        notes = {"lasting": lasting} | ({} if best is None else {"best": best})
        self._saving = self._writer.submit(self._write, step, unflatten_dict(leaves), notes)

    def check(self) -> bool:
        """Whether no save is under way. It raises the error of one that has failed."""
        if self._saving and self._saving.done():
            self.wait()
        return not self._saving

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(self, step: int, tree: dict[str, Any], notes: dict[str, Any]) -> None:
        folder, hosts = self.folder / str(step), jax.process_count()
        own = folder if hosts == 1 else folder / f"host-{jax.process_index()}"
        if self.folder.remote and self._verified is not None:  # all hosts have resumed from it
            self._clear_local(self._verified)
            self._verified = None
        try:
            self.folder.write(f"{step}{_UNFINISHED}", "")
            manifest = {"format": 1, "step": step, **notes, "sha256": _write_arrays(own, tree)}
            if hosts > 1:
                own.write_json(_PART, manifest["sha256"])
                if jax.process_index():
                    own.drop_mirror()
                    return
                manifest |= {"format": FORMAT, "hosts": hosts, "sha256": _all_parts(folder, hosts)}
            folder.write_json(_MANIFEST, sealed(manifest))
        except Exception as error:  # Orbax raises all kinds
            shutil.rmtree(own.path, ignore_errors=True)
            if may_pass(error):
                raise
            cause = str(error).partition(" [")[0]
            raise UserError(
                f"Could not save step {step} in {self.folder}: {cause}. Earlier checkpoints are "
                "untouched. Once there is room to write, the same command resumes."
            ) from error
        self.folder.remove(f"{step}{_UNFINISHED}")
        folder.drop_mirror()
        self._retire_old()

    def _retire_old(self) -> None:
        steps = self.steps()
        best = {self.best(step) for step in steps[-self.keep :]}
        for step in steps[: -self.keep]:
            if step not in best and not self._manifest(step).get("lasting"):
                self.folder.write(f"{step}{_UNFINISHED}", "")
                self.folder.remove(f"{step}/{_MANIFEST}")
        self._clear_unfinished()

    def _clear_unfinished(self) -> None:
        for marker in self.folder.files():
            step = marker.removesuffix(_UNFINISHED)
            if step != marker and step.isdigit():
                if not self.folder.has(f"{step}/{_MANIFEST}"):
                    (self.folder / step).clear()
                    self._clear_local(int(step))
                self.folder.remove(marker)

    def _clear_local(self, step: int) -> None:
        for path in [self.folder.path / str(step), *self.folder.path.glob(f"{step}.orbax*")]:
            shutil.rmtree(path, ignore_errors=True)

    def _fault(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything. A remote one is fetched."""
        folder = self.folder / str(step)
        if not (manifest := self._manifest(step)):
            return f"{_MANIFEST} is missing or does not match its checksum"
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer rtd_jax. Upgrade to read it.")
        if manifest["step"] != step:
            return f"its manifest is for step {manifest['step']}"
        for name, checksum in manifest["sha256"].items():
            if not folder.has(name):
                return f"{name} is missing"
            if sha256(folder.pull(name)) != checksum:
                return f"{name} does not match its checksum"
        self._verified = step
        return None

    def _manifest(self, step: int) -> dict[str, Any]:
        """Empty unless it is sound."""
        try:
            manifest = json.loads(self.folder.read(f"{step}/{_MANIFEST}"))
        except (FileNotFoundError, ValueError):
            return {}
        return manifest if isinstance(manifest, dict) and manifest == sealed(manifest) else {}

    def _set_aside(self, step: int) -> Folder:
        name = f"{step}.damaged"
        while (self.folder / name).files():
            name += "+"
        (self.folder / str(step)).move_to(self.folder / name)
        return self.folder / name


def _write_arrays(folder: Folder, tree: dict[str, Any]) -> dict[str, str]:
    """Gives the checksum of each file."""
    if jax.process_count() > 1:
        shutil.rmtree(folder.path, ignore_errors=True)  # what a killed run left in this mirror
        folder.path.mkdir(parents=True)
        (folder.path / _BLOCKS).write_bytes(safetensors.numpy.save(flatten_dict(tree, sep="/")))
    else:
        with _orbax() as checkpointer, plainly_named(folder.path.parent) as parent:
            checkpointer.save(parent / folder.path.name, tree, force=True)
        _restore(folder.path)  # it counts as saved only if it opens
    names = Folder(folder.path).files()
    checksums = {name: sha256(_flushed(folder.path / name)) for name in names}
    for name in checksums:
        folder.push(name)
    return checksums


def _read_blocks(path: Path) -> dict[str, Any]:
    return unflatten_dict(safetensors.numpy.load_file(path / _BLOCKS), sep="/")


def _all_parts(folder: Folder, hosts: int) -> dict[str, str]:
    """Their checksums, once each host has written them. This thread may use no collective."""
    checksums: dict[str, str] = {}
    deadline = time.monotonic() + _PART_SECONDS
    for part in (f"host-{host}" for host in range(hosts)):
        while not folder.has(f"{part}/{_PART}"):
            if time.monotonic() > deadline:
                raise Unreachable(f"{folder}/{part} was not written in time.")
            time.sleep(0.1)
        checksums |= {
            f"{part}/{name}": x for name, x in folder.read_json(f"{part}/{_PART}").items()
        }
    return checksums


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of its own fields."""
    fields = {name: value for name, value in manifest.items() if name != "seal"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    return fields | {"seal": digest.hexdigest()}


def _flushed(path: Path) -> Path:
    """So that the manifest cannot reach the disk before what it vouches for."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path


def _restore(path: Path) -> dict[str, Any]:
    """Reads through links, so that Orbax never sees a user's path.

    Format 1 has no top-level index if it was written under a path with `[`. The index of its one
    process serves as well.
    """
    parts = list(path.iterdir())
    if not (path / "manifest.ocdbt").exists():
        parts += (path / "ocdbt.process_0").iterdir()
    with _orbax() as checkpointer, tempfile.TemporaryDirectory(prefix="rtd-") as view:
        for name, part in {part.name: part for part in parts}.items():
            Path(view, name).symlink_to(part)
        return checkpointer.restore(view)


def _orbax() -> Any:
    """A checkpointer that acts for this process alone and waits for no other."""
    import orbax.checkpoint as ocp  # here, since it takes seconds to import

    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    # It writes in place, since a mounted bucket cannot rename a folder. Our manifest commits.
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    return ocp.Checkpointer(handler, multiprocessing_options=alone, temporary_path_class=in_place)
