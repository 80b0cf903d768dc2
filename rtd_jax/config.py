"""Every setting, with its type, range and default. `docs/configuration.md` explains them."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple


class Range(NamedTuple):
    """The values that a number may take, ends included."""

    low: float
    high: float
    description: str


Count = Annotated[int, Range(1, 2**31 - 1, "a whole number of 1 or more")]
Whole = Annotated[int, Range(0, 2**31 - 1, "a whole number of 0 or more")]
Length = Annotated[int, Range(8, 2**20, "a whole number of 8 or more")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "a number above 0")]
Weight = Annotated[float, Range(0, math.inf, "a number of 0 or more")]
Share = Annotated[float, Range(0, 1, "a number from 0 to 1")]
Rate = Annotated[float, Range(math.ulp(0), 1, "a number above 0, up to 1")]
BelowOne = Annotated[float, Range(0, math.nextafter(1, 0), "a number from 0 to below 1")]

OptimizerName = Literal["paper_adam", "adamw", "muon"]
Selection = Literal["exact", "coin", "words", "spans"]
Dtype = Literal["float32", "bfloat16"]
Platform = Literal["cpu", "gpu", "tpu"]
TokenizerKind = Literal["wordpiece", "bpe", "unigram"]
Separator = Literal["auto", "blank-lines", "lines", "files"]
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"]


@dataclass(frozen=True)
class ModelConfig:
    """The discriminator, which is the encoder that a run is for."""

    architecture: Literal["classic", "modern"] = "classic"
    layers: Count = 12
    width: Count = 256
    heads: Count | None = None  # heads of width 64
    feed_forward_width: Count | None = None  # 4 × width
    embedding_width: Count | None = None  # the width
    max_positions: Length = 512
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne | None = None  # the same as dropout
    init_scale: Positive = 0.02
    local_window: Count = 64
    repeat_heads: Whole = 0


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
    kind: Literal["trained", "tied", "uniform", "frozen"] = "trained"
    layers: Count | None = None  # the discriminator's
    width: Count | None = None  # the discriminator's
    heads: Count | None = None  # heads of width 64
    feed_forward_width: Count | None = None  # in the discriminator's proportion to the width
    max_positions: Length | None = None  # the discriminator's
    embeddings: Literal["shared", "gdes", "separate"] = "shared"
    output: Literal["tied", "linear"] = "tied"
    optimizer: GeneratorOptimizerConfig = GeneratorOptimizerConfig()


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["rtd", "mlm", "electric"] = "rtd"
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


@dataclass(frozen=True)
class OptimizerConfig:
    name: OptimizerName = "paper_adam"
    learning_rate: Positive = 5e-4
    schedule: Literal["linear", "wsd"] = "linear"
    warmup_steps: Whole | None = None  # a tenth of the run
    decay_share: Rate = 0.2
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-6
    weight_decay: Weight = 0.01
    clip_norm: Positive = 1.0
    layer_decay: Rate = 1.0


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 1_000_000
    batch_size: Count = 128
    sequence_length: Length = 128
    max_skipped_steps: Count = 20


@dataclass(frozen=True)
class TokenizerConfig:
    """The tokenizer that is trained when none is given."""

    kind: TokenizerKind = "wordpiece"
    vocab_size: Count = 30_522
    lowercase: bool = False


@dataclass(frozen=True)
class ReadConfig:
    """What settles how a file is read, where the file itself does not."""

    format: Format = "auto"
    encoding: str | None = None
    delimiter: str | None = None
    tfds_dir: str | None = None
    text_field: str | None = None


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
    model: ModelConfig = ModelConfig()
    generator: GeneratorConfig = GeneratorConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    evaluation: EvaluationConfig = EvaluationConfig()


@dataclass(frozen=True)
class FinetuneTrainConfig:
    epochs: Count = 3
    batch_size: Count = 32
    sequence_length: Length = 128
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne | None = None  # the same as dropout
    seeds: Count = 1
    max_skipped_steps: Count = 20


@dataclass(frozen=True)
class TaskConfig(ReadConfig):
    """Where a task finds its examples in a file, and how it cuts them."""

    pair_field: str | None = None
    label_field: str | None = None
    decimal: Literal["auto", "point", "comma"] = "auto"
    swap_pairs: bool = False
    window_overlap: Whole = 128
    max_answer_tokens: Count = 30


@dataclass(frozen=True)
class FinetuneConfig(RunConfig):
    train: FinetuneTrainConfig = FinetuneTrainConfig()
    data: TaskConfig = TaskConfig()
