"""Reads and writes what sentence-transformers adds to a model's folder."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from rtd_jax.checkpoints.metadata import Pooling, PoolingMode, Similarity, VectorLayer
from rtd_jax.data.batch import Params
from rtd_jax.errors import UserError, reading_stored
from rtd_jax.hub.files import read_tensors, write_tensors
from rtd_jax.hub.tensors import Links, TensorLink, dense_links, norm_links, to_params, to_tensors
from rtd_jax.models.stored import StoredModel
from rtd_jax.nn.pooling import ACTIVATIONS
from rtd_jax.storage.folder import Folder

_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
FILES = (_MODULES, _MODEL, _TRANSFORMER)  # and a folder for each module
MODULE_FOLDER = re.compile(r"\d+_\w+/")

# Older releases have a flag for each mode, and join the vectors in this order.
_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# For each kind of model that we compute: its transformer's task, what that gives, and its name.
_OUTPUTS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}

Settings = dict[str, Any]


class _NotComputed(Exception):
    """Names a part of a model that would change its numbers."""


def module_files(path: Path) -> list[str]:
    """The files that modules may have in their own folders."""
    with reading_stored(f"{path}/{_MODULES}"):
        places = [x["path"] for x in _read(path, _MODULES) if _is_subfolder(x["path"])]
    names = ("config.json", "model.safetensors", "pytorch_model.bin")
    return [f"{place}/{name}" for place in places for name in names]


def with_modules(model: StoredModel, path: Path) -> StoredModel:
    """The model with what its folder adds, or else with the obstacle to computing that."""
    if not (modules := _read(path, _MODULES)):
        return model
    try:
        with reading_stored(f"{model.name}/{_MODULES}, or the config of a module,"):
            return _with_modules(model, path, modules)
    except _NotComputed as obstacle:
        return replace(model, metadata=replace(model.metadata, obstacle=str(obstacle)))


def _with_modules(model: StoredModel, path: Path, modules: list[Settings]) -> StoredModel:
    about = _read(path, _MODEL)
    names = [_TRANSFORMER, *sorted(file.name for file in path.glob("sentence_*_config.json"))]
    text: Settings = next(filter(None, (_read(path, name) for name in names)), {})
    kind = about.get("model_type", "SentenceTransformer")
    _check_transformer(kind, modules[0], text)

    positions = model.network.spec.max_positions
    length = min(text.get("max_seq_length") or model.tokenizer.max_length or positions, positions)
    files: Settings = {_MODEL: about, _TRANSFORMER: text}
    if kind == "CrossEncoder":
        _check_reranker(modules, about, text)
        carried = replace(model.metadata.carried, files=files | {_MODULES: modules})
        tokenizer = model.tokenizer.with_settings(model_max_length=length)
        metadata = replace(model.metadata, carried=carried)
        return replace(model, tokenizer=tokenizer, metadata=metadata)

    pooling = replace(
        _read_pooling(path, modules[1:], about),
        max_length=length,
        lowercase=bool(text.get("do_lower_case")),
    )
    params = dict(model.network.params)
    for index, links in _links(pooling, model.network.spec.width).items():
        folder = path / modules[2 + index]["path"]
        tensors = read_tensors(folder)
        try:
            params["pooling"] = params.get("pooling", {}) | to_params(tensors, links)
        except UserError as error:
            raise UserError(f"{folder}: {error}") from None
    carried = replace(model.metadata.carried, files=files)
    metadata = replace(model.metadata, pooling=pooling, carried=carried)
    return replace(model, network=replace(model.network, params=params), metadata=metadata)


def _check_transformer(kind: str, module: Settings, settings: Settings) -> None:
    if kind not in _OUTPUTS:
        raise _NotComputed(f"the model_type {kind} in {_MODEL}")
    if _kind_of(module) != "Transformer" or module["path"] not in ("", "."):
        raise _NotComputed(f"the module {module['type']} in {module['path'] or '.'}/")
    task, output, name = _OUTPUTS[kind]
    usual = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": name,
    }
    understood = ("max_seq_length", "do_lower_case", "unpad_inputs")
    for key, value in settings.items():
        if value and key not in understood and value != usual.get(key):
            raise _NotComputed(f"{key}={json.dumps(value)} in {_TRANSFORMER}")


def _check_reranker(modules: list[Settings], about: Settings, text: Settings) -> None:
    if modules[1:]:
        raise _NotComputed(f"the module {modules[1]['type']} in a CrossEncoder")
    if (about.get("prompts") or {}).get(about.get("default_prompt_name")):
        raise _NotComputed(f"a CrossEncoder's default_prompt_name in {_MODEL}")
    if text.get("do_lower_case"):
        raise _NotComputed(f"a CrossEncoder's do_lower_case in {_TRANSFORMER}")


def _read_pooling(path: Path, modules: list[Settings], about: Settings) -> Pooling:
    if not modules or _kind_of(modules[0]) != "Pooling":
        raise _NotComputed(f"the module {modules[0]['type']}" if modules else "no Pooling module")
    config = _module_config(path, modules[0])
    modes = config.get("pooling_mode") or [x for x, flag in _FLAGS.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in _FLAGS]:
        raise _NotComputed(f"the pooling mode {unknown[0]}")
    layers = [_read_layer(path, module) for module in modules[1:]]
    normalize = layers[-1:] == [VectorLayer("Normalize")]
    similarity = about.get("similarity_fn_name")
    fields = {
        "mode": modes if modes[1:] else modes[0],
        "layers": layers[: len(layers) - normalize],
        "normalize": normalize,
        "dimensions": about.get("truncate_dim"),
        "prompts": [(name, text or "") for name, text in (about.get("prompts") or {}).items()],
        "default_prompt": about.get("default_prompt_name"),
        "include_prompt": config.get("include_prompt", True),
        "similarity": similarity if similarity in get_args(Similarity) else "cosine",
    }
    return msgspec.convert(fields, Pooling)


def _read_layer(path: Path, module: Settings) -> VectorLayer:
    config = _module_config(path, module)
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise _NotComputed(f"{key}={config[key]} in {module['path']}/config.json")
    match _kind_of(module):
        case "Normalize" | "LayerNorm" as kind:
            return VectorLayer(kind)
        case "Dropout":
            return VectorLayer("Dropout", rate=config.get("dropout", 0.2))
        case "Dense":
            activation = config.get("activation_function", "torch.nn.Tanh")
            name = activation.rpartition(".")[2]
            if not activation.startswith("torch.nn.") or name not in ACTIVATIONS:
                raise _NotComputed(f"the activation {activation} in {module['path']}/config.json")
            bias, residual = config.get("bias", True), config.get("use_residual", False)
            return VectorLayer("Dense", config["out_features"], name, bias, residual)
    raise _NotComputed(f"the module {module['type']}")


def _kind_of(module: Settings) -> Any:
    """Classes have moved within the library. Another package's may only share the name."""
    name = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None


def _module_config(path: Path, module: Settings) -> Settings:
    if not _is_subfolder(module["path"]):
        raise _NotComputed(f"the module {module['type']} in {module['path']}/")
    if _kind_of(module) == "Pooling" and not (path / module["path"] / "config.json").is_file():
        raise _NotComputed(f"a Pooling module without its {module['path']}/config.json")
    return dict(_read(path, f"{module['path']}/config.json"))


def _is_subfolder(place: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*", place))


def _read(path: Path, file: str) -> Any:
    return Folder(path).read_json(file) if (path / file).is_file() else {}


def _links(pooling: Pooling, width: int) -> dict[int, list[TensorLink]]:
    """The parameters of each layer that has any."""
    sized = enumerate(zip(pooling.layers, pooling.widths(width), strict=False))
    found = {n: list(_layer_links(f"layer_{n}", layer, size)) for n, (layer, size) in sized}
    return {index: links for index, links in found.items() if links}


def blank_layers(pooling: Pooling, width: int) -> Params:
    """Zeros, in the layout that its layers' weights have among a network's."""
    layers: Params = {}
    for links in _links(pooling, width).values():
        layers |= to_params({link.names[0]: np.zeros(link.shape) for link in links}, links)
    return {"pooling": layers} if layers else {}


def _layer_links(path: str, layer: VectorLayer, inputs: int) -> Links:
    if layer.kind == "LayerNorm":
        yield from norm_links(f"{path}/norm", "norm", inputs)
    if layer.width:
        yield from dense_links(f"{path}/linear", "linear", inputs, layer.width, bias=layer.bias)
        if layer.residual and inputs != layer.width:
            yield from dense_links(f"{path}/residual", "residual", inputs, layer.width, bias=False)


def write_modules(path: Path, model: StoredModel) -> None:
    """Writes the files that came with the model, and over them what its pooling says."""
    folder, files, network = Folder(path), model.metadata.carried.files, model.network
    for file, content in files.items():
        folder.write_json(file, content)
    if not (pooling := model.metadata.pooling):
        return
    modules, links = [], _links(pooling, network.spec.width)
    for index, (kind, config) in enumerate(_module_configs(pooling, network.spec.width)):
        place, name = f"{index}_{kind}" if index else "", f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": place, "type": name})
        if config:
            folder.write_json(f"{place}/config.json", config)
        if own := links.get(index - 2):
            write_tensors(path / place, to_tensors(network.params["pooling"], own))
    text = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    folder.write_json(_MODULES, modules)
    folder.write_json(_TRANSFORMER, files.get(_TRANSFORMER, {}) | text)
    folder.write_json(_MODEL, files.get(_MODEL, {}) | _model_config(pooling))


def _model_config(pooling: Pooling) -> Settings:
    return {
        "prompts": dict(pooling.prompts),
        "default_prompt_name": pooling.default_prompt,
        "similarity_fn_name": pooling.similarity,
    } | ({"truncate_dim": pooling.dimensions} if pooling.dimensions else {})


def _module_configs(pooling: Pooling, width: int) -> list[tuple[str, Settings]]:
    """In the oldest layout that can say it, so that most releases read it."""
    config: Settings = {"word_embedding_dimension": width}
    if list(pooling.modes) == [mode for mode in _FLAGS if mode in pooling.modes]:
        config |= {_FLAGS["mean"]: False} | {_FLAGS[mode]: True for mode in pooling.modes}
    else:
        config["pooling_mode"] = pooling.modes
    config |= {} if pooling.include_prompt else {"include_prompt": False}
    sized = zip(pooling.layers, pooling.widths(width), strict=False)
    layers = [(str(layer.kind), _layer_config(layer, inputs)) for layer, inputs in sized]
    last: list[tuple[str, Settings]] = [("Normalize", {})] if pooling.normalize else []
    return [("Transformer", {}), ("Pooling", config), *layers, *last]


def _layer_config(layer: VectorLayer, inputs: int) -> Settings:
    match layer.kind:
        case "Dense":
            module = "linear" if layer.activation == "Identity" else "activation"
            return {
                "in_features": inputs,
                "out_features": layer.width,
                "bias": layer.bias,
                "activation_function": f"torch.nn.modules.{module}.{layer.activation}",
            } | ({"use_residual": True} if layer.residual else {})
        case "LayerNorm":
            return {"dimension": inputs}
        case "Dropout":
            return {"dropout": layer.rate}
    return {}
