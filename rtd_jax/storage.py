"""Folders that may live in an object store such as `gs://`.

All other code reads and writes local files. A remote folder has a mirror on local disk, and files
move between the two whole, since an object store can neither append, rename a folder nor lock.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rtd_jax.errors import UserError

Location = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    return "://" in os.fspath(location)


def cache_dir() -> Path:
    """Where mirrors and compiled programs are kept. It is safe to delete between runs."""
    if chosen := os.environ.get("RTD_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rtd_jax"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` once it is written in full."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class Folder:
    """A local or remote folder. Names are relative to it, with forward slashes."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location).rstrip("/") or os.fspath(location)
        self.remote = is_remote(location)
        if self.remote:
            self._store, self._prefix = _connect(self.location)
            root, _, inside = self.location.partition("://")[2].partition("/")
            # Mirrors nest as their folders do, so a subfolder finds what its parent has fetched.
            bucket = hashlib.sha256(self.location.removesuffix(inside).rstrip("/").encode())
            self.path = cache_dir() / "mirrors" / f"{root}-{bucket.hexdigest()[:8]}" / inside
        else:
            self.path = Path(location).expanduser().absolute()

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.location}/{name}")

    def has(self, name: str) -> bool:
        """Whether this file exists."""
        if self.remote:
            return bool(self._store.isfile(f"{self._prefix}/{name}"))
        return (self.path / name).is_file()

    def files(self) -> list[str]:
        """The names of all files, at any depth."""
        if self.remote:
            found = self._store.find(f"{self._prefix}/")
            return sorted(name.removeprefix(f"{self._prefix}/") for name in found)
        paths = (path for path in self.path.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in paths)

    def pull(self, name: str) -> Path:
        """The local path of a file, fetched afresh if the folder is remote."""
        if self.remote:
            with replacing(self.path / name) as scratch:
                self._store.get_file(f"{self._prefix}/{name}", str(scratch))
        return self.path / name

    def pull_all(self) -> Path:
        """The local path of the folder, with every file fetched afresh if it is remote."""
        if self.remote:
            for name in self.files():
                self.pull(name)
        return self.path

    def push(self, name: str) -> None:
        """Publishes a file that was written under `path`."""
        if self.remote:
            self._store.put_file(str(self.path / name), f"{self._prefix}/{name}")

    def push_all(self) -> None:
        if self.remote:
            for name in Folder(self.path).files():
                self.push(name)

    def read(self, name: str) -> str:
        """A file's text. It leaves the mirror alone, where another thread may be writing."""
        if self.remote:
            data = self._store.cat_file(f"{self._prefix}/{name}")
        else:
            data = (self.path / name).read_bytes()
        return data.decode("utf-8-sig", errors="replace")

    def write(self, name: str, text: str) -> None:
        """Replaces a file at once: a reader sees the old text or the new, never a part."""
        with replacing(self.path / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
        self.push(name)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise UserError(f"{self}/{name} is damaged: it is not valid JSON ({error}).") from None

    def remove(self, name: str) -> None:
        """Deletes a file, if it exists."""
        if self.remote and self.has(name):
            self._store.rm_file(f"{self._prefix}/{name}")
        (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Deletes the folder and all that is in it."""
        if self.remote:
            for name in self.files():
                self._store.rm_file(f"{self._prefix}/{name}")
        if self.path.exists():
            shutil.rmtree(self.path)

    def drop_mirror(self) -> None:
        """Frees the local disk that a remote folder takes."""
        if self.remote:
            shutil.rmtree(self.path, ignore_errors=True)

    def move_to(self, other: "Folder") -> None:
        """Renames the folder. In an object store that is a copy and a deletion, not one act."""
        other.drop_mirror()
        self.pull_all().rename(other.path)
        other.push_all()
        self.clear()

    def require_empty(self) -> None:
        """Refuses a place that holds anything, so that nothing is overwritten unasked."""
        if self.path.is_file() or self.files():
            raise UserError(f"{self} exists and is not empty. Choose another place, or remove it.")


def _connect(url: str) -> tuple[Any, str]:
    import fsspec  # here, since most runs have no remote folder

    try:
        # Other hosts write to these folders, so a remembered listing would be wrong.
        store, prefix = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        remedy = " Install it with: pip install gcsfs" if url.startswith("gs://") else ""
        raise UserError(f"Cannot open {url}: {str(error).rstrip('.')}.{remedy}") from None
    return store, prefix.rstrip("/")
