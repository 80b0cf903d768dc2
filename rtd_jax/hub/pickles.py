"""Reads what `torch.save` wrote, without torch and without running anything from the file.

A pickle can only call what `find_class` hands it. Here that is an ordered dict, and stand-ins
that note where each tensor lies.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from rtd_jax.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
}


class _View(NamedTuple):
    """Where a tensor lies in a storage, counted in elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def cut(self, data: bytes, dtype: np.dtype) -> np.ndarray:
        """NumPy refuses a view that reaches outside `data`."""
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes: dict[str, np.dtype] = {}  # of each storage that the pickle mentions

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code from a file is run")

    def persistent_load(self, reference: Any) -> str:
        _, kind, key, _device, _size, *view = reference
        if any(view):
            raise pickle.UnpicklingError("it has storage views, which PyTorch 0.4 did away with")
        self.dtypes[key] = np.dtype(_STORAGE_TYPES[kind])
        return key


def read_pickle(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a state dict, in the zip form or in the form before PyTorch 1.6."""
    with path.open("rb") as file:
        read = _read_zip if file.peek(2).startswith(b"PK") else _read_legacy
        try:
            return read(file)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} cannot be read as plain PyTorch weights: {error}. Fetch it again, or "
                "save the model as safetensors with save_pretrained()."
            ) from None


def _read_zip(file: IO[bytes]) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"))
        views = unpickler.load()
        storages = {key: archive.read(f"{root}/data/{key}") for key in unpickler.dtypes}
    return _cut(views, storages, unpickler.dtypes)


def _read_legacy(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Five pickles in a row, then each storage as its length and its bytes."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it does not begin as such files do")
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file)
    views = unpickler.load()
    storages = {}
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        storages[key] = file.read(size)
        if len(storages[key]) < size:
            raise ValueError("it ends early")
    return _cut(views, storages, unpickler.dtypes)


def _cut(
    views: dict[str, Any], storages: dict[str, bytes], dtypes: dict[str, np.dtype]
) -> dict[str, np.ndarray]:
    tensors = {}
    for name, view in views.items():
        if not isinstance(view, _View):
            raise ValueError(f"{name!r} is not a tensor")
        tensors[str(name)] = view.cut(storages[view.storage], dtypes[view.storage])
    return tensors
