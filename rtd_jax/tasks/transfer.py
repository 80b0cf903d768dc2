"""Which of a trained network's weights a network for a new task starts from."""

from rtd_jax.batch import Params
from rtd_jax.hub import Network
from rtd_jax.specs import NetworkSpec

_WHOLE_PIECE = ("classification", "regression")


def starting_weights(source: Network, spec: NetworkSpec) -> Params:
    """The body, and as much of the head as transformers would keep. The rest starts afresh."""
    old, head = source.spec, source.params.get("head", {})
    kept = {}
    # A regression's output layer is in its old targets' units, and training uses standard scores.
    if old.head == spec.head != "regression" and sorted(old.labels) == sorted(spec.labels):
        columns = [old.labels.index(label) for label in spec.labels] or slice(None)
        kept = head | {
            "output": {name: part[..., columns] for name, part in head["output"].items()}
        }
    elif spec.modern:
        if old.head not in ("none", "rtd", "linear_mlm"):  # its other heads all begin alike
            kept = {"dense": head["dense"], "norm": head["norm"]}
    elif spec.head in _WHOLE_PIECE:
        if old.head in _WHOLE_PIECE:
            kept = {"dense": head["dense"]}
        elif "pooler" in source.params:
            kept = {"dense": source.params["pooler"]}
    return {name: source.params[name] for name in ("embeddings", "encoder")} | {"head": kept}
