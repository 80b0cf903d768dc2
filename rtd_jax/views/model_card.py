"""The README.md of an exported model.

Whatever a user can have written stands in fenced JSON, where it cannot begin a line and so cannot
close the fence. None of it reaches the YAML header.
"""

import json
from typing import Any, NamedTuple

from rtd_jax.specs import NetworkSpec

_SUMMARIES = {
    "none": "encoder with no head",
    "rtd": "discriminator, which gives each token a logit: positive means replaced",
    "mlm": "masked language model",
    "linear_mlm": "generator, stored as a token classifier whose labels are the vocabulary",
    "classification": "text classifier",
    "regression": "regression model, whose one logit is the predicted value",
    "tagging": "tagger",
    "qa": "model for extractive question answering",
}
_METHODS = {
    "rtd": "Pre-trained by Replaced Token Detection",
    "mlm": "Pre-trained by masked language modelling",
    "electric": "Pre-trained as Electric, so each logit is an energy with no fixed threshold,",
}
_FAMILIES = {"electra": "An ELECTRA", "bert": "A BERT", "modernbert": "A ModernBERT"}
_PIPELINES = {
    "none": "feature-extraction",
    "rtd": "feature-extraction",
    "mlm": "fill-mask",
    "linear_mlm": "token-classification",
    "classification": "text-classification",
    "regression": "text-classification",
    "tagging": "token-classification",
    "qa": "question-answering",
}
# These say where and how a run was carried out, not what it learned.
_LEFT_OUT = ("checkpoint.", "log.", "profile.", "parallel.", "hardware.", "data.tfds_dir")


class Provenance(NamedTuple):
    """The run that made a model."""

    kind: str  # "pretrain" or "finetune"
    step: int
    recipe: dict[str, Any]  # under dotted keys
    metrics: dict[str, Any]  # the last held-out line, if there is one
    base_model: str | None


def model_card(spec: NetworkSpec, class_name: str, parameters: int, run: Provenance | None) -> str:
    sections = [
        f"---\nlibrary_name: transformers\npipeline_tag: {_PIPELINES[spec.head]}\n"
        f"tags:\n- {spec.family}\n- rtd-jax\n---",
        f"# {class_name}",
        f"{_FAMILIES[spec.family]} {_SUMMARIES[spec.head]}. It has {spec.layers} layers of width "
        f"{spec.width}, {spec.vocab_size:,} tokens and {parameters:,} parameters.",
        f"```python\nfrom transformers import AutoTokenizer, {class_name}\n\n"
        'tokenizer = AutoTokenizer.from_pretrained("path/to/this/model")\n'
        f'model = {class_name}.from_pretrained("path/to/this/model")\n```',
    ]
    if spec.modern and spec.head == "rtd":
        sections.append(
            "transformers has no such head for ModernBERT. It loads the encoder and reports the "
            "`rtd_head.*` tensors as unused; rtd_jax reads them."
        )
    if spec.head in ("classification", "tagging"):
        sections += ["## Labels", _fenced(spec.labels)]
    sections += _training(run) if run else ["Converted by rtd_jax, which did not train it."]
    return "\n\n".join(sections) + "\n"


def _training(run: Provenance) -> list[str]:
    method = (
        _METHODS[run.recipe.get("objective.name", "rtd")]
        if run.kind == "pretrain"
        else "Fine-tuned"
    )
    recipe = {"base_model": run.base_model} | run.recipe
    recipe = {
        key: value
        for key, value in recipe.items()
        if value is not None and not key.startswith(_LEFT_OUT)
    }
    figures = {
        name: float(f"{value:.4g}")
        for name, value in run.metrics.items()
        if isinstance(value, float) and name != "time"
    }
    sections = ["## Training", f"{method} with rtd_jax, for {run.step:,} steps.", _fenced(recipe)]
    if figures:
        sections += [f"## Held-out results at step {run.metrics['step']:,}", _fenced(figures)]
    return sections


def _fenced(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    for line_break in "\x85\u2028\u2029":  # JSON leaves these alone, and some readers obey them
        text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    return f"```json\n{text}\n```"
