"""Run as a process with several devices: one step's gradients under the given layouts.

Usage: layout_worker.py OUT MODE:DEVICES...
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from small_steps import large_params, make_feed, make_objective, uneven_batch

from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.training import hosts
from rtd_jax.training.parallel import DeviceLayout, device_mesh
from rtd_jax.training.trainer import Trainer

ROWS = 16


def measure(mode, devices):
    layout = DeviceLayout(mode, device_mesh(jax.devices()[:devices]))
    objective = make_objective({"model.dropout": 0.0})
    trainer = Trainer(objective, OptimizerConfig(), layout, steps=9, rows=ROWS, microbatch_size=4)
    if mode == "fsdp":
        leaves = jax.tree.leaves(trainer.init(0))
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    share = held / sum(leaf.nbytes for leaf in leaves) if mode == "fsdp" else None

    # Adam would hide a gradient that is several times too large, so it is taken out whole.
    def step(state, feed, axis=None):
        gradients, sums = trainer.function.gradients(state, feed, axis)
        return state._replace(params=gradients), sums

    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), trainer.shapes)
    state = layout.place(state._replace(params=large_params(objective)))
    feed = jax.tree.map(lambda x: x[layout.own_rows(ROWS)], make_feed(uneven_batch(ROWS)))
    state, sums = layout.compile_step(step, trainer.shapes)(state, feed)
    return {"gradients": layout.to_host(state.params), "sums": layout.to_host(sums), "share": share}


if __name__ == "__main__":
    hosts.connect()
    results = {name: measure(name.split(":")[0], int(name.split(":")[1])) for name in sys.argv[2:]}
    if hosts.is_primary():
        Path(sys.argv[1]).write_bytes(pickle.dumps(results))
