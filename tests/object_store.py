"""A stand-in object store, `standin://BUCKET/KEY`, which keeps each object as one flat file.

Its rules are an object store's: objects appear whole, there are no folders, and nothing can be
appended to, renamed or locked. `STANDIN_STORE` names the directory that holds the objects.
"""

import os
import shutil
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec


class ObjectStore(fsspec.AbstractFileSystem):
    protocol = "standin"
    cachable = False

    @property
    def root(self):
        return Path(os.environ["STANDIN_STORE"])

    def _object(self, path):
        return self.root / quote(self._strip_protocol(path), safe="")

    def info(self, path, **_):
        name = self._strip_protocol(path)
        if self._object(path).is_file():
            return {"name": name, "type": "file", "size": self._object(path).stat().st_size}
        self.ls(path)
        return {"name": name, "type": "directory", "size": 0}

    def ls(self, path, detail=True, **_):
        prefix = self._strip_protocol(path) + "/"
        entries = {}
        for key in (unquote(file.name) for file in self.root.iterdir()):
            if key.startswith(prefix):
                child, slash, _ = key.removeprefix(prefix).partition("/")
                kind = "directory" if slash else "file"
                entries[child] = {"name": prefix + child, "type": kind, "size": 0}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values()) if detail else [entry["name"] for entry in entries.values()]

    def _open(self, path, mode="rb", **_):
        if mode != "rb":
            raise NotImplementedError(f"objects are written whole, not opened with {mode!r}")
        return self._object(path).open("rb")

    def put_file(self, lpath, rpath, **_):
        upload = self.root / f".{uuid.uuid4().hex}"
        shutil.copyfile(lpath, upload)
        upload.replace(self._object(rpath))

    def get_file(self, rpath, lpath, **_):
        shutil.copyfile(self._object(rpath), lpath)

    def rm_file(self, path):
        self._object(path).unlink()

    def mv(self, *_, **__):
        raise NotImplementedError("an object store cannot rename")


fsspec.register_implementation("standin", ObjectStore, clobber=True)
