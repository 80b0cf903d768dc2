"""Reads and writes the files with which sentence-transformers makes vectors of hidden states."""

import logging
from pathlib import Path
from typing import Any

from rtd_jax.checkpoints.metadata import Pooling
from rtd_jax.errors import reading_stored
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

_PROMPTS = "config_sentence_transformers.json"
FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json", _PROMPTS)
_MODES: dict[Any, str] = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}


def read_pooling(path: Path, name: str, positions: int) -> Pooling | None:
    """None for a model that is no sentence encoder, or one that we cannot compute exactly."""
    folder = Folder(path)

    def read(file: str) -> Any:
        return folder.read_json(file) if folder.has(file) else {}

    if not (modules := read("modules.json")):
        return None
    with reading_stored(f"{name}/modules.json"):
        kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        config = read(f"{kinds.get('Pooling')}/config.json")
        flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
        named = config.get("pooling_mode") or [x for x in flags if x != "include_prompt"]
        named = [named] if isinstance(named, str) else named
        mode = next((mode for mode, flag in _MODES.items() if named in ([mode], [flag])), None)
        text, about = read("sentence_bert_config.json"), read(_PROMPTS)
        length = text.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length")
        obstacles = [
            f"a {x} module" for x in kinds.keys() - {"Transformer", "Pooling", "Normalize"}
        ]
        obstacles += [f"the pooling {named}"] * (mode is None)
        prompt = (about.get("prompts") or {}).get(about.get("default_prompt_name")) or ""
        if mode and not obstacles:
            longest = int(min(length or positions, positions))
            return Pooling(
                mode, "Normalize" in kinds, longest, bool(text.get("do_lower_case")), prompt
            )
    log.warning(
        f"{name} has {obstacles[0]}, which rtd_jax does not compute. Its vectors here are plain "
        "means of hidden states, and differ from those of sentence-transformers."
    )
    return None


def write_pooling(path: Path, pooling: Pooling, width: int) -> None:
    """In the layout that every release of sentence-transformers since 2.0 reads."""
    folder, kinds = Folder(path), ["Transformer", "Pooling", *["Normalize"] * pooling.normalize]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    flags = {f"pooling_mode_{flag}": mode == pooling.mode for mode, flag in _MODES.items()}
    text = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    contents = (modules, text, {"word_embedding_dimension": width} | flags)
    for file, content in zip(FILES, contents, strict=False):
        folder.write_json(file, content)
    if pooling.prompt:
        prompts = {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
        folder.write_json(_PROMPTS, prompts)
