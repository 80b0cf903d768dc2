"""Small transformers models to compare with. Their weights are large, so that faults show."""

import functools
from dataclasses import replace

import jax
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.settings import FinetuneConfig, TaskConfig
from rtd_jax.models.network import Network
from rtd_jax.models.stored import StoredRun

LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZöŞı"
# No special token has the id that BERT gives it.
TOKENS = [
    *["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", ".", ",", "the", "chef", "cooked", "meal"],
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS),
]
POSITIONS = 48
_SIZES = {
    "vocab_size": len(TOKENS),
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,
}
_FAMILIES = {
    "Electra": {"embedding_size": 24, "layer_norm_eps": 1e-2},
    "Bert": {},
    "Roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "XLMRoberta": {"type_vocab_size": 1},
    "DistilBert": {"hidden_dim": 40},
    # Few buckets, so that short texts reach the logarithmic ones.
    "DebertaV2": {
        "relative_attention": True,
        "position_biased_input": False,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
    },
    "ModernBert": {
        "local_attention": 8,
        "local_rope_theta": 50.0,
        "global_rope_theta": 900.0,
        "bos_token_id": 0,
        "cls_token_id": 0,
        "eos_token_id": 2,
        "sep_token_id": 2,
    },
}


def reference(class_name, seed=0, **settings):
    """A stock model in which every weight, norm and bias is random."""
    family = next(family for family in _FAMILIES if class_name.startswith(family))
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**_SIZES | _FAMILIES[family] | settings)).eval()
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float("norm.weight" in name.lower()), 0.3)
    return model


def save(model, folder, tokens=TOKENS, **options):
    """Writes the model and a cased WordPiece tokenizer, with transformers alone."""
    backend = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    types = ["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", *types, "attention_mask"],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("cls", "pad", "sep", "unk", "mask")},
    ).save_pretrained(folder)
    model.save_pretrained(folder, **options)
    return folder


RTD_HEAD = {f"rtd_head.{x}.{y}" for x in ("dense", "output") for y in ("weight", "bias")}


def load_stock(folder, unexpected=()):
    """Opens a folder with the class that it names, and requires that every weight finds a place."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert set(report.pop("unexpected_keys")) == set(unexpected)
    assert not any(report.values()), report
    return model.eval()


def run_stock(model, folder, *texts):
    """The model's output for a text or a pair, through the folder's tokenizer."""
    with torch.no_grad():
        return model(
            **transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
        )


@functools.cache
def shapes(spec):
    tokens = np.zeros((1, 8), np.int32)
    return jax.eval_shape(Network(spec).init, jax.random.key(0), tokens)["params"]


def random_params(spec, seed=0):
    """Large weights in the layout that `nn` gives them."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        value = rng.normal(float(path[-1].key == "scale"), 0.3, leaf.shape).astype(np.float32)
        if len(value) == spec.table_rows:
            value[spec.vocab_size :] = 0
        return value

    return jax.tree.map_with_path(draw, shapes(spec))


def assert_same(tree, other):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), tree, other)


def as_run(stored, data=TaskConfig(), sequence_length=POSITIONS, **notes):  # noqa: B008
    """The model as if it had been loaded from a fine-tuning run's workdir."""
    metadata = Metadata(sequence_length, steps=7, **notes)
    run = StoredRun(RunRecord(FinetuneConfig(data=data), {}, {}, metadata), {}, 7, [], {})
    return replace(stored, metadata=metadata, run=run)
