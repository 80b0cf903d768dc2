"""Every setting, with its type, range and default. `docs/reference.md` explains them."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Optional, TypeAlias, TypeVar

from msgspec import Meta

_INT, _FLOAT = 2**31 - 1, sys.float_info.max

Count = Annotated[int, Meta(ge=1, le=_INT, description="a whole number of 1 or more")]
Whole = Annotated[int, Meta(ge=0, le=_INT, description="a whole number of 0 or more")]
Length = Annotated[int, Meta(ge=8, le=2**20, description="a whole number of 8 or more")]
Shortlist = Annotated[int, Meta(ge=2, le=2**14, description="a whole number from 2 to 16,384")]
Positive = Annotated[float, Meta(gt=0, le=_FLOAT, description="a number above 0")]
Weight = Annotated[float, Meta(ge=0, le=_FLOAT, description="a number of 0 or more")]
Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
Rate = Annotated[float, Meta(gt=0, le=1, description="a number above 0, up to 1")]
BelowOne = Annotated[float, Meta(ge=0, lt=1, description="a number from 0 to below 1")]

# A recipe may leave such a setting at None, and the run chooses it before anything reads it.
if TYPE_CHECKING:
    _Value = TypeVar("_Value")
    Open: TypeAlias = Annotated[_Value, "or None"]
else:
    Open = Optional

Sharing = Literal["shared", "gdes", "separate"]
GeneratorKind = Literal["trained", "tied", "uniform", "frozen", "unigram"]
OptimizerName = Literal["paper_adam", "adamw", "muon"]
Selection = Literal["exact", "coin", "words", "spans"]
ExportFormat = Literal["transformers", "onnx", "onnx-int8"]
Dtype = Literal["float32", "bfloat16"]
Platform = Literal["cpu", "gpu", "tpu"]
TokenizerKind = Literal["wordpiece", "bpe", "unigram"]
Transfer = Literal["keep", "trim", "extend", "replace"]
Separator = Literal["auto", "blank-lines", "lines", "files"]
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "workbook"]


@dataclass(frozen=True)
class ModelConfig:
    """The discriminator, which is the encoder that a run is for."""

    architecture: str = "classic"  # one of `models.catalog`
    layers: Count = 12
    width: Count = 256
    heads: Count | None = None  # heads of width 64
    feed_forward_width: Count | None = None  # 4 × width
    embedding_width: Count | None = None  # the width
    max_positions: Length = 512
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne | None = 0.0  # which a fused kernel needs. None is as dropout
    init_scale: Positive = 0.02
    local_window: Count = 64
    repeat_heads: Whole = 0
    keep_class: bool = False  # of `--init`: a BERT does not become an ELECTRA


@dataclass(frozen=True)
class GeneratorOptimizerConfig:
    """Where the generator's optimizer differs. What is left at None is as in `optimizer`."""

    name: OptimizerName | None = None
    learning_rate: Positive | None = None
    beta1: BelowOne | None = None
    beta2: BelowOne | None = None
    epsilon: Positive | None = None
    weight_decay: Weight | None = None
    clip_norm: Positive | None = None


@dataclass(frozen=True)
class GeneratorConfig:
    kind: GeneratorKind = "trained"
    layers: Count | None = None  # the discriminator's
    width: Count | None = None  # the discriminator's
    heads: Count | None = None  # heads of width 64
    feed_forward_width: Count | None = None  # in the discriminator's proportion to the width
    max_positions: Length | None = None  # the discriminator's
    embeddings: Sharing = "shared"
    output: Literal["tied", "linear"] = "tied"
    optimizer: GeneratorOptimizerConfig = GeneratorOptimizerConfig()


@dataclass(frozen=True)
class ObjectiveConfig:
    name: str = "rtd"  # one of `objectives.catalog`
    selection: Selection = "exact"
    selection_rate: Rate = 0.15
    span_words: Count = 3
    mask_share: Share = 0.85
    temperature: Positive = 1.0
    start_temperature: Positive | None = None
    temperature_steps: Count = 10_000
    disallow_correct: bool = False
    sample_without_dropout: bool = False
    reduction: Literal["mean", "sum"] = "mean"
    discriminator_weight: Weight = 50.0
    correction_weight: Weight = 0.0
    same_document_weight: Weight = 0.0
    vector_weight: Weight = 0.0
    start_share: BelowOne = 0.0  # of the weights of `--init`, in the model
    softmax_size: Shortlist | None = None  # the whole vocabulary


@dataclass(frozen=True)
class OptimizerConfig:
    name: OptimizerName = "paper_adam"
    learning_rate: Open[Positive] = 5e-4
    schedule: Literal["linear", "wsd"] = "linear"
    warmup_steps: Whole | None = None  # a tenth of the run
    decay_share: Rate = 0.2
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-6
    weight_decay: Weight = 0.01
    clip_norm: Positive = 1.0
    layer_decay: Rate = 1.0
    token_rate_factor: Positive = 1.0


@dataclass(frozen=True)
class TrainConfig:
    steps: Open[Whole] = 1_000_000
    minutes: Positive | None = None  # in place of steps
    batch_size: Open[Count] = 128
    sequence_length: Open[Length] = 128
    random_token_types: bool = True
    max_skipped_steps: Count = 20


@dataclass(frozen=True)
class TokenizerConfig:
    """The tokenizer that is trained when none is given."""

    kind: Open[TokenizerKind] = "wordpiece"
    vocab_size: Open[Count] = 30_522
    lowercase: Open[bool] = False


@dataclass(frozen=True)
class RunTokenizerConfig(TokenizerConfig):
    """With what a run does to the tokenizer of the model that it continues from."""

    transfer: Open[Transfer] = "keep"
    new_words: Count = 8000
    context_weight: Weight = 0.0  # of what its neighbours say of a new token's embedding
    source: str | None = None  # a tokenizer to take in place of training one


@dataclass(frozen=True)
class ReadConfig:
    """What settles how a file is read, where the file itself does not."""

    format: Format = "auto"
    encoding: str | None = None
    delimiter: str | None = None
    quotes: Literal["auto", "cells", "text"] = "auto"  # whether they enclose cells
    sheet: str | None = None
    tfds_dir: str | None = None
    text_field: str | None = None
    ignore_fields: str | None = None  # with commas between them


@dataclass(frozen=True)
class DataConfig(ReadConfig):
    """How sources become a corpus, and how corpora are mixed."""

    documents: Separator = "auto"
    deduplicate: bool = False
    heldout_share: BelowOne = 0.01
    weights: tuple[Positive, ...] = ()


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Count = 10_000
    every_minutes: Positive = 30.0
    keep: Count = 3
    keep_every_steps: Count | None = None


@dataclass(frozen=True)
class LogConfig:
    every_steps: Count = 100


@dataclass(frozen=True)
class EvaluationConfig:
    every_steps: Count = 10_000
    rows: Count = 1024


@dataclass(frozen=True)
class ProfileConfig:
    start_step: Whole | None = None
    steps: Count = 5


@dataclass(frozen=True)
class ParallelConfig:
    mode: Literal["pmap", "jit", "fsdp"] = "pmap"


@dataclass(frozen=True)
class HardwareConfig:
    """How the step is computed. The platform's profile fills in what is left at None."""

    platform: Platform | None = None
    dtype: Dtype | None = None
    microbatch_size: Count | None = None
    steps_per_call: Count | None = None
    attention: Literal["plain", "fused"] | None = None
    remat: bool | None = None
    scan: bool | None = None


@dataclass(frozen=True)
class RunConfig:
    """The settings that pre-training and fine-tuning have in common."""

    seed: Whole = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()
    parallel: ParallelConfig = ParallelConfig()
    hardware: HardwareConfig = HardwareConfig()


@dataclass(frozen=True)
class PretrainConfig(RunConfig):
    recipe: str | None = None  # the built-in one that these settings start from
    model: ModelConfig = ModelConfig()
    generator: GeneratorConfig = GeneratorConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    tokenizer: RunTokenizerConfig = RunTokenizerConfig()
    data: DataConfig = DataConfig()
    evaluation: EvaluationConfig = EvaluationConfig()


@dataclass(frozen=True)
class FinetuneTrainConfig:
    epochs: Open[Count] = 3
    batch_size: Count = 32
    sequence_length: Length = 128
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne | None = 0.0  # which a fused kernel needs. None is as dropout
    seeds: Count = 1
    keep_best: bool = True
    temperature: Positive = 0.1  # of the embedding task's softmax
    max_skipped_steps: Count = 20


@dataclass(frozen=True)
class TaskConfig(ReadConfig):
    """Where a task finds its examples in a file, and how it cuts them."""

    pair_field: str | None = None
    label_field: str | None = None
    positive_label: str | None = None  # of two, the one that sorts last
    label_separator: str | None = None  # between the labels in a cell
    decimal: Literal["auto", "point", "comma"] = "auto"
    offsets: Literal["auto", "characters", "utf16"] = "auto"  # what those of entities count
    swap_pairs: bool = False
    window_overlap: Whole = 128
    max_answer_tokens: Count = 30


@dataclass(frozen=True)
class TeacherConfig:
    texts: Count = 20_000  # the most that it labels
    epochs: Count | None = None  # of its own fine-tuning


@dataclass(frozen=True)
class UnlabelledConfig(ReadConfig):
    """How the raw text for a teacher is read."""

    documents: Separator = "auto"


@dataclass(frozen=True)
class FinetuneConfig(RunConfig):
    train: FinetuneTrainConfig = FinetuneTrainConfig()
    data: TaskConfig = TaskConfig()
    teacher: TeacherConfig = TeacherConfig()
    unlabelled: UnlabelledConfig = UnlabelledConfig()


@dataclass(frozen=True)
class AutoTrainConfig(FinetuneTrainConfig):
    minutes: Positive = 60.0  # of the whole job


@dataclass(frozen=True)
class AutoConfig(FinetuneConfig):
    train: AutoTrainConfig = AutoTrainConfig()
