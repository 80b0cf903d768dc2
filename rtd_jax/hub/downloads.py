"""Turns a model's name into a local folder."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from rtd_jax.errors import Unreachable, UserError, suggest
from rtd_jax.storage.folder import Folder, is_remote

_SMALL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "spm.model",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "adapter_config.json",
]
# In order of preference. Only the first that a model has is downloaded.
_WEIGHT_FILES = [
    ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"],
]
_RETRY_SECONDS = (1, 4, 15)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def fetch(name: str, *, weights: bool = True, also: Sequence[str] = ()) -> Path:
    """A local folder as it is, or a copy of a remote folder or of a model on the Hugging Face Hub.

    With `weights=False` only the tokenizer and the config are copied. The files in `also`
    always are.
    """
    if not is_remote(name) and (local := _local_folder(name)):
        return local
    copy = _copy_from_store if is_remote(name) else _copy_from_hub
    if not weights:
        return copy(name, [*_SMALL_FILES, *also])
    for patterns in _WEIGHT_FILES:
        folder = copy(name, [*_SMALL_FILES, *also, *patterns])
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form [OWNER/]MODEL[@REVISION], and begins with no local folder."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).is_dir()


def _local_folder(name: str) -> Path | None:
    """None if `name` can only be meant as a hub name."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    if is_hub_name(name):
        return None
    neighbours = sorted(str(other) for other in path.parent.glob("*/"))
    hint = suggest(str(path), neighbours) if 0 < len(neighbours) <= 20 else "Check the path."
    raise UserError(f"There is no folder {name!r}. {hint}")


def _copy_from_store(url: str, patterns: list[str]) -> Path:
    folder = Folder(url)
    names = folder.files()
    if not names:
        raise UserError(f"There is nothing at {url}. Check the address.")
    for pattern in patterns:
        for earlier_copy in folder.path.glob(pattern):
            if earlier_copy.relative_to(folder.path).as_posix() not in names:
                earlier_copy.unlink()
    for name in names:
        if any(fnmatch(name, x) and name.count("/") == x.count("/") for x in patterns):
            folder.pull(name)
    return folder.path


def _copy_from_hub(name: str, patterns: list[str]) -> Path:
    """The client retries each file, but not its first request, which asks for the revision."""
    for pause in _RETRY_SECONDS:
        with suppress(Unreachable):
            return _download(name, patterns)
        time.sleep(pause)
    return _download(name, patterns)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # here, since most models are local

    model, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(model, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # its HTTP client's errors share no narrower base with its own
        fault = _passing_fault(error)
        cause = str(fault or error).strip().partition("\n")[0].rstrip(".")
        if fault:
            raise Unreachable(
                f"There is no folder {name!r}, and the Hugging Face Hub does not answer ({cause})."
            ) from None
        raise UserError(
            f"There is no folder {name!r}, and no model of that name could be fetched from the "
            f"Hugging Face Hub ({cause}). Check the spelling and the connection; for a private "
            "model, run: hf auth login"
        ) from None


def _passing_fault(error: BaseException | None) -> BaseException | None:
    """A busy hub or a broken connection. The client reports either as a file that is not cached."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        # By name, since the client has changed its HTTP library more than once.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if status in (408, 429) or status >= 500 or "TransportError" in kinds:
            return error
        error = error.__cause__
    return None
