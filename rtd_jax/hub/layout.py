"""The table that pairs each of our parameters with its tensors in transformers."""

from collections.abc import Iterator
from typing import NamedTuple

from rtd_jax.specs import NetworkSpec

# What a class with a head puts before the names of the body's tensors.
PREFIXES = {"electra": "electra.", "bert": "bert.", "modernbert": "model."}


class Slot(NamedTuple):
    """One parameter. Where it has several tensors, they are joined along their first axis."""

    path: str  # in our tree, with slashes
    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor

    @property
    def transposed(self) -> bool:
        return self.path.endswith("/kernel")

    @property
    def aligned(self) -> bool:
        """Whether it has a row for each token, and so also the rows that alignment adds."""
        return self.path in ("embeddings/tokens", "head/table", "head/bias")


Slots = Iterator[Slot]


def body_slots(spec: NetworkSpec, *, pooler: bool) -> Slots:
    """The names have no prefix. `pooler` says whether there is a pooler, used or not."""
    yield from _modern_body(spec) if spec.modern else _classic_body(spec)
    if spec.family == "bert" and spec.head in ("classification", "regression"):
        yield from _dense("head/dense", "pooler.dense", spec.width, spec.width)
    elif spec.family == "bert" and pooler:
        yield from _dense("pooler", "pooler.dense", spec.width, spec.width)


def head_slots(spec: NetworkSpec) -> Slots:
    width = spec.width
    outputs = {"regression": 1, "qa": 2}.get(spec.head, len(spec.labels))
    match spec.family, spec.head:
        case _, "none":
            pass
        case "modernbert", "rtd":
            yield from _dense("head/dense", "rtd_head.dense", width, width)
            yield from _dense("head/output", "rtd_head.output", width, 1)
        case _, "rtd":
            yield from _dense("head/dense", "discriminator_predictions.dense", width, width)
            yield from _dense("head/output", "discriminator_predictions.dense_prediction", width, 1)
        case "modernbert", head:
            yield from _dense("head/dense", "head.dense", width, width, bias=False)
            yield from _norm("head/norm", "head.norm", width, bias=False)
            if head == "mlm":
                yield Slot("head/bias", ("decoder.bias",), (spec.vocab_size,))
            else:
                yield from _dense("head/output", "classifier", width, outputs)
        case family, "mlm":
            transform, bias = {
                "electra": ("generator_predictions", "generator_lm_head.bias"),
                "bert": ("cls.predictions.transform", "cls.predictions.bias"),
            }[family]
            yield from _dense("head/dense", f"{transform}.dense", width, spec.embedding_width)
            yield from _norm("head/norm", f"{transform}.LayerNorm", spec.embedding_width)
            yield Slot("head/bias", (bias,), (spec.vocab_size,))
        case _, "linear_mlm":
            yield Slot("head/table", ("classifier.weight",), (spec.vocab_size, width))
            yield Slot("head/bias", ("classifier.bias",), (spec.vocab_size,))
        case _, "qa":
            yield from _dense("head/output", "qa_outputs", width, outputs)
        case "electra", "classification" | "regression":
            yield from _dense("head/dense", "classifier.dense", width, width)
            yield from _dense("head/output", "classifier.out_proj", width, outputs)
        case _:
            yield from _dense("head/output", "classifier", width, outputs)


def _classic_body(spec: NetworkSpec) -> Slots:
    width, inner, embedding = spec.width, spec.feed_forward_width, spec.embedding_width
    for ours, theirs, rows in [
        ("tokens", "word", spec.vocab_size),
        ("positions", "position", spec.max_positions),
        ("types", "token_type", spec.type_count),
    ]:
        name = f"embeddings.{theirs}_embeddings.weight"
        yield Slot(f"embeddings/{ours}", (name,), (rows, embedding))
    yield from _norm("embeddings/norm", "embeddings.LayerNorm", embedding)
    if embedding != width:
        yield from _dense("encoder/projection", "embeddings_project", embedding, width)

    for layer in range(spec.layers):
        ours, theirs = f"encoder/block_{layer}", f"encoder.layer.{layer}"
        qkv = [f"{theirs}.attention.self.{part}" for part in ("query", "key", "value")]
        merge = f"{theirs}.attention.output"
        yield from _dense(f"{ours}/attention/qkv", qkv, width, width)
        yield from _dense(f"{ours}/attention/output", f"{merge}.dense", width, width)
        yield from _norm(f"{ours}/attention_norm", f"{merge}.LayerNorm", width)
        yield from _dense(f"{ours}/up", f"{theirs}.intermediate.dense", width, inner)
        yield from _dense(f"{ours}/down", f"{theirs}.output.dense", inner, width)
        yield from _norm(f"{ours}/feed_forward_norm", f"{theirs}.output.LayerNorm", width)


def _modern_body(spec: NetworkSpec) -> Slots:
    width, inner = spec.width, spec.feed_forward_width
    yield Slot("embeddings/tokens", ("embeddings.tok_embeddings.weight",), (spec.vocab_size, width))
    yield from _norm("embeddings/norm", "embeddings.norm", width, bias=False)
    for layer in range(spec.layers):
        ours, theirs = f"encoder/block_{layer}", f"layers.{layer}"
        if layer > 0:
            yield from _norm(f"{ours}/attention_norm", f"{theirs}.attn_norm", width, bias=False)
        yield from _norm(f"{ours}/feed_forward_norm", f"{theirs}.mlp_norm", width, bias=False)
        for path, name, inputs, outputs in [
            ("attention/qkv", "attn.Wqkv", width, 3 * width),
            ("attention/output", "attn.Wo", width, width),
            ("up", "mlp.Wi", width, 2 * inner),
            ("down", "mlp.Wo", inner, width),
        ]:
            yield from _dense(f"{ours}/{path}", f"{theirs}.{name}", inputs, outputs, bias=False)
    yield from _norm("encoder/final_norm", "final_norm", width, bias=False)


def _dense(
    path: str, layers: str | list[str], inputs: int, outputs: int, *, bias: bool = True
) -> Slots:
    layers = [layers] if isinstance(layers, str) else layers
    yield Slot(f"{path}/kernel", tuple(f"{layer}.weight" for layer in layers), (outputs, inputs))
    if bias:
        yield Slot(f"{path}/bias", tuple(f"{layer}.bias" for layer in layers), (outputs,))


def _norm(path: str, layer: str, width: int, *, bias: bool = True) -> Slots:
    yield Slot(f"{path}/scale", (f"{layer}.weight",), (width,))
    if bias:
        yield Slot(f"{path}/bias", (f"{layer}.bias",), (width,))
