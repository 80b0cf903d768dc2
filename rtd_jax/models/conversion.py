"""Reads and writes a network as transformers has it: config.json and the weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from rtd_jax.checkpoints.metadata import Carried, Metadata
from rtd_jax.data.batch import Vocabulary
from rtd_jax.errors import UserError, reading_stored
from rtd_jax.hub.config import HubConfig, require
from rtd_jax.hub.files import Tensors, read_object, read_tensor_file, read_tensors, write_tensors
from rtd_jax.hub.tensors import standard_names, to_params, to_tensors
from rtd_jax.models.catalog import FAMILIES
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.models.stored import TrainedNetwork
from rtd_jax.storage.folder import Folder

EXPORT_FORMAT = 1  # of the metadata in config.json, under "rtd_jax"

_CLASS_SUFFIXES: dict[Head, str] = {
    "none": "Model",
    "rtd": "ForPreTraining",
    "mlm": "ForMaskedLM",
    "linear_mlm": "ForTokenClassification",  # whose labels are the vocabulary
    "sequence_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
}
_TASK_HEADS: tuple[Head, ...] = (
    "sequence_classification",
    "token_classification",
    "question_answering",
)

# Keys of config.json that an export must not take over, since they describe the files it replaces.
_OF_THE_FILES = re.compile(
    r"_.*|transformers_version|torch_dtype|auto_map|tokenizer_class|tie_word_embeddings|rtd_jax"
    r"|id2label|label2id|num_labels|problem_type|labels_are_vocabulary|decoder_bias"
)
# Each of these would change what the network computes, or which weights it has.
_NOT_COMPUTED = (
    "quantization_config",
    "pruned_heads",
    "rope_scaling",
    "is_causal",
    "transformers_weights",
)
# Keys that hold only as long as the head is the one that they came with.
_OF_THE_HEAD = ("sbert_ce_default_activation_function", "sentence_transformers", "finetuning_task")
# Without these, a CrossEncoder puts a sigmoid on a regression's value.
_IDENTITY = "torch.nn.modules.linear.Identity"
_NO_ACTIVATION = {
    "sbert_ce_default_activation_function": _IDENTITY,
    "sentence_transformers": {"activation_fn": _IDENTITY},
}


def class_name(spec: NetworkSpec) -> str:
    """The class that computes this network in transformers."""
    if (head := spec.exported_head()) is None:
        raise UserError(
            f"transformers has no {spec.class_prefix} class with this {spec.head} head, so the "
            "network cannot be exported exactly."
            + " Train generators with generator.output=tied."
            * (spec.head == "linear_mlm")
        )
    return spec.class_prefix + _CLASS_SUFFIXES[head]


def hub_config(spec: NetworkSpec, vocabulary: Vocabulary) -> HubConfig:
    """The contents of config.json."""
    config: HubConfig = {"architectures": [class_name(spec)], "model_type": spec.family}
    config |= spec.to_config(vocabulary) | {"dtype": "float32"}
    labels = spec.labels
    if spec.problem_type:
        config["problem_type"] = spec.problem_type
    if spec.head == "linear_mlm":
        config["labels_are_vocabulary"] = True
        labels = labels or _unnamed(spec.vocab_size)
    if labels:
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    return config


def hub_tensors(network: TrainedNetwork) -> Tensors:
    """The weights under their names in transformers, without the rows that alignment added."""
    spec, params = network.spec, network.spec.exported_params(network.params)
    prefix = "" if spec.exported_head() == "none" else spec.tensor_prefix
    body = to_tensors(params, spec.body_links(pooler="pooler" in params), prefix)
    return body | to_tensors(params, spec.head_links())


def write_network(
    folder: Path, network: TrainedNetwork, vocabulary: Vocabulary, metadata: Metadata = Metadata()
) -> None:
    """Writes config.json and model.safetensors."""
    config = metadata.carried.config | hub_config(network.spec, vocabulary)
    if metadata.task and network.spec.problem_type == "regression":
        config |= _NO_ACTIVATION
    config |= metadata.carried.head_config
    if shared := metadata.exported():
        config["rtd_jax"] = {"format": EXPORT_FORMAT} | shared
    Folder(folder).write_json("config.json", config)
    write_tensors(folder, hub_tensors(network))


def read_body_spec(folder: Path) -> NetworkSpec:
    """It needs only config.json, so a model can be refused before its weights are fetched."""
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{folder} has an adapter, which rtd_jax does not compute. Merge it into the weights "
            "with PEFT's merge_and_unload(), and save the result in a new folder."
        )
    config = read_object(folder / "config.json")
    with _blaming(folder / "config.json"):
        name = config.get("model_type", "bert")  # BERT's first releases predate the key
        if name not in list(FAMILIES):
            raise UserError(f"model_type is {name!r}. Use a model of: {', '.join(FAMILIES)}.")
        for key in _NOT_COMPUTED:
            require(key, config.get(key) or None, None)
        return FAMILIES[name].from_config(config)


def read_network(folder: Path) -> TrainedNetwork:
    """Reads a model of any family, with its head. Every tensor is accounted for."""
    spec, config = read_body_spec(folder), read_object(folder / "config.json")
    stored = read_tensors(folder)
    with _blaming(folder):
        tensors = standard_names(stored, spec.tensor_prefix, spec.tied_tensors)
    with _blaming(folder / "config.json"):
        spec = _with_head(spec, config, tensors)
    return _network(folder, spec, tensors)


def read_generator(file: Path, discriminator: NetworkSpec) -> TrainedNetwork:
    stored = read_tensor_file(file)
    with _blaming(file):
        tensors = standard_names(stored, discriminator.tensor_prefix, discriminator.tied_tensors)
    return _network(file, discriminator.released_generator(tensors), tensors)


def _network(source: Path, spec: NetworkSpec, tensors: Tensors) -> TrainedNetwork:
    pooler = any(name.startswith("pooler.") for name in tensors)
    used = {name: tensor for name, tensor in tensors.items() if not spec.ignores(name)}
    with _blaming(source):
        links = [*spec.body_links(pooler=pooler), *spec.head_links()]
        return TrainedNetwork(spec, to_params(used, links))


def read_metadata(folder: Path) -> Metadata:
    """What an export of ours adds to config.json. Other models have none."""
    match read_object(folder / "config.json").get("rtd_jax") or {}:
        case {"format": int(version)} if version > EXPORT_FORMAT:
            raise UserError(f"{folder} was exported by a newer rtd_jax. Upgrade to read it.")
        case stored:
            with reading_stored(f"{folder}/config.json"):
                return msgspec.convert(stored, Metadata)


def read_carried(folder: Path, spec: NetworkSpec, vocabulary: Vocabulary) -> Carried:
    """What config.json says that `hub_config` would not say again."""
    config = read_object(folder / "config.json")
    head = {key: config[key] for key in _OF_THE_HEAD if key in config}
    if spec.problem_type == "regression":  # as we call any one output. A pipeline tells them apart
        head |= {key: config[key] for key in ("id2label", "label2id") if key in config}
        head["problem_type"] = config.get("problem_type")
    known = {*hub_config(spec.with_head("none"), vocabulary), *head, *_NOT_COMPUTED}
    rest = [key for key in config if key not in known and not _OF_THE_FILES.fullmatch(key)]
    return Carried({key: config[key] for key in rest}, head)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _with_head(spec: NetworkSpec, config: HubConfig, tensors: Tensors) -> NetworkSpec:
    """The tensors decide where they can, since many configs name the wrong class, or none."""

    def has(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in tensors)

    head = spec.head_in(has) or (_named_head(config) if has("classifier.") else "none")
    if head not in ("sequence_classification", "token_classification"):
        return spec.with_head(head)

    named = config.get("id2label") or {}
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        raise UserError("id2label must number its labels 0, 1, 2 and so on.")
    labels = tuple(str(named[str(index)]) for index in range(len(named)))
    [*_, output] = spec.with_head(head).head_links()  # its bias
    labels = labels or _unnamed(np.size(tensors.get(output.names[0], [0, 0])))
    if head == "token_classification":
        return spec.with_head(head, labels)
    if len(labels) == 1:
        return spec.with_head(head, ("value",), "regression")
    if (problem := config.get("problem_type") or "single_label_classification") == "regression":
        raise UserError(
            f"problem_type is regression, with {len(labels)} outputs. Only 1 is supported."
        )
    return spec.with_head(head, labels, str(problem))


def _named_head(config: HubConfig) -> Head:
    if config.get("labels_are_vocabulary"):
        return "linear_mlm"
    for head in _TASK_HEADS:
        if _CLASS_SUFFIXES[head] in str(config.get("architectures")):
            return head
    suffixes = ", ".join(_CLASS_SUFFIXES[head] for head in _TASK_HEADS)
    raise UserError(
        f"The weights have a classifier, but architectures is {config.get('architectures')}. It "
        f"must name a class that ends in one of: {suffixes}."
    )


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))
