"""Checkpoints that are either whole and verified, or never used.

Orbax writes the arrays. It neither notices a flipped bit nor falls back to an older step, so a
manifest of checksums is written last, and only a checkpoint that matches its manifest counts.
While a step is being written or deleted, a marker `STEP.unfinished` says that it is not damaged.
Only the first host writes markers and manifests: Cloud Storage takes one write a second to a name.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
from flax.traverse_util import unflatten_dict

from rtd_jax.checkpoints.arrays import Arrays, by_name, read_arrays, start_writing
from rtd_jax.checkpoints.upgrades import checksums_before_3, fitted_before_3
from rtd_jax.config.settings import CheckpointConfig
from rtd_jax.data.batch import Params
from rtd_jax.errors import Unreachable, UserError, may_pass
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

FORMAT = 3
_MANIFEST = "manifest.json"
_UNFINISHED = ".unfinished"


class Checkpoints:
    """The `checkpoints/` folder of a workdir. Every host saves, and the primary one tidies."""

    def __init__(self, folder: Folder, keep: int = CheckpointConfig.keep) -> None:
        self.folder = folder
        self.keep = keep
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._verified: int | None = None  # the step that was last found sound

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

    def rewind_to_sound_best(self) -> None:
        """Sets aside a damaged best step and all after it, so that it is trained again."""
        while (latest := self.latest_sound(tidy=True)) is not None:
            best = self.best(latest)
            if best is None or best == latest or not (fault := self._fault(best)):
                return
            log.warning(
                f"Checkpoint {best}, which scored best, is damaged: {fault}. It is set aside with "
                "all later ones, and those steps are trained again."
            )
            for step in reversed(self.steps()):
                if step >= best:
                    self._set_aside(step)

    def require_sound(self, step: int) -> None:
        if step not in (steps := self.steps()):
            kept = ", ".join(map(str, steps)) or "none"
            raise UserError(f"{self.folder} has no checkpoint {step}. It keeps: {kept}.")
        if step != self._verified and (fault := self._fault(step)):
            raise UserError(f"Checkpoint {step} in {self.folder} is damaged: {fault}.")

    def best(self, step: int) -> int | None:
        """The step that had scored best when this one was saved, in a run that keeps its best."""
        return self._manifest(step).get("best")

    def read(self, step: int, part: str | None = None) -> dict[str, Any]:
        """A sound step's arrays, or those of one part such as "params", as nested NumPy arrays."""
        arrays = self._read(step, lambda stored: {x: None for x in stored if part in (None, x[0])})
        return unflatten_dict(arrays)[part] if part else unflatten_dict(arrays)

    def restore(self, step: int, shapes: Any, shardings: Any) -> Any:
        """A sound step's state, checked against `shapes`. Each host reads only its own shards."""
        wanted = by_name(shapes)

        def check(stored: Arrays) -> Arrays:
            for name, each in wanted.items():
                if name not in stored or tuple(stored[name].shape) != each.shape:
                    raise UserError(
                        f"Checkpoint {step} in {self.folder} is of another run: it has no "
                        f"{'/'.join(name)} of shape {each.shape}."
                    )
            return by_name(shardings)

        arrays = self._read(step, check)
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])

    def save(
        self,
        step: int,
        state: Any,
        *,
        lasting: bool = False,
        best: int | None = None,
        fitted: dict[str, Any] | None = None,
    ) -> None:
        """Copies the state from the devices, and writes it in the background. Every host calls it.

        A lasting checkpoint says so itself, and so survives a resume with other settings.
        `fitted` is what held-out data settled for these weights, such as a threshold.
        """
        self.wait()
        with self._explaining_failure(step):
            if jax.process_index() == 0:
                self.folder.write(f"{step}{_UNFINISHED}", "")
            finish = start_writing(self.folder / str(step), by_name(state))
        notes = {"lasting": lasting, "best": best, "fitted": fitted or {}}
        self._saving = self._writer.submit(self._commit, step, finish, notes)

    def check(self) -> bool:
        """Whether no save is under way. It raises the error of one that has failed."""
        if self._saving and self._saving.done():
            self.wait()
        return not self._saving

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _read(self, step: int, choose: Callable[[Arrays], Arrays]) -> Arrays:
        folder = self.folder / str(step)
        try:
            return read_arrays(folder, self._manifest(step)["format"], choose)
        except Exception as error:  # Orbax raises all kinds
            if may_pass(error) or isinstance(error, UserError):
                raise
            kind = Unreachable if folder.remote else UserError  # its checksums were right
            raise kind(f"Cannot open checkpoint {step} in {self.folder}: {error}") from None
        finally:
            folder.drop_mirror()

    def _commit(self, step: int, finish: Callable[[], None], notes: dict[str, Any]) -> None:
        folder = self.folder / str(step)
        with self._explaining_failure(step):
            finish()
            if jax.process_index():
                return
            if "manifest.ocdbt" not in (checksums := folder.checksums()):  # Orbax only warns
                raise FileNotFoundError("the index of its arrays was not written")
            manifest = {"format": FORMAT, "step": step, **notes, "crc32c": checksums}
            folder.flush()  # so that the manifest cannot reach the disk before what it vouches for
            folder.write_json(_MANIFEST, sealed(manifest))
        self.folder.remove(f"{step}{_UNFINISHED}")
        folder.drop_mirror()
        self._retire_old()

    @contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises all kinds
            if not (path := self.folder.path / str(step)).joinpath(_MANIFEST).exists():
                shutil.rmtree(path, ignore_errors=True)  # to free the disk
            if may_pass(error) or isinstance(error, UserError):
                raise
            cause = str(error).partition(" [")[0]
            failure = f"Could not save step {step} in {self.folder}: {cause}."
            if self.folder.remote:  # which took the marker, so we may write there
                raise Unreachable(failure) from error
            raise UserError(
                f"{failure} Earlier checkpoints are untouched. Once there is room to write, the "
                "same command resumes."
            ) from error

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
                self.folder.remove(marker)

    def _fault(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        folder = self.folder / str(step)
        if not (manifest := self._manifest(step)):
            return f"{_MANIFEST} is missing or does not match its checksum"
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer rtd_jax. Upgrade to read it.")
        if manifest["step"] != step:
            return f"its manifest is for step {manifest['step']}"
        if "crc32c" in manifest:
            expected, found = manifest["crc32c"], folder.checksums()
        else:
            expected, found = checksums_before_3(manifest, folder)
        for name, checksum in expected.items():
            if found.get(name) != checksum:
                return f"{name} {'does not match its checksum' if name in found else 'is missing'}"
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


def store(folder: Folder, params: Params) -> None:
    """Writes weights that never change, as a checkpoint of step 0. Every host calls it."""
    checkpoints = Checkpoints(folder)
    checkpoints.save(0, {"params": params})
    checkpoints.wait()


def read_fitted(workdir: Folder, step: int) -> dict[str, Any]:
    """What was saved as `fitted` with a sound step."""
    manifest = Checkpoints(workdir / "checkpoints")._manifest(step)
    return manifest["fitted"] if "fitted" in manifest else fitted_before_3(workdir, step)


def read_references(workdir: Folder) -> Params:
    """The frozen weights that a run's loss reads, if it has any."""
    checkpoints = Checkpoints(workdir / "references")
    if not checkpoints.steps():
        return {}
    checkpoints.require_sound(0)
    return checkpoints.read(0, "params")


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of its own fields."""
    fields = {name: value for name, value in manifest.items() if name != "seal"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    return fields | {"seal": digest.hexdigest()}
