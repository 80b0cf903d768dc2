"""Joining the hosts of a run, and letting one act for all."""

import functools
import ipaddress
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from rtd_jax.errors import UserError, may_pass

_HEARTBEAT_SECONDS = 30  # how soon the others give up on a host that fell silent


@functools.cache
def connect() -> None:
    """Joins the other hosts if RTD_COORDINATOR is set. It must precede any other use of JAX.

    With "auto", JAX finds them through the TPU runtime or Slurm. With HOST:PORT it probes nothing,
    and RTD_PROCESS_COUNT and RTD_PROCESS_ID say the rest.
    """
    coordinator = os.environ.get("RTD_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    options = _whole_slurm_node() if coordinator == "auto" else _stated_cluster(coordinator)
    # The loop handles SIGTERM itself, in the same way on one host and on many.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **options)
    except ValueError as error:  # a failure to connect is no mistake, and is worth another try
        remedy = (
            " JAX finds its hosts only on a Cloud TPU VM, under Slurm, Open MPI or Kubernetes. "
            "Elsewhere, set RTD_COORDINATOR=HOST:PORT, RTD_PROCESS_COUNT and RTD_PROCESS_ID."
        )
        raise UserError(
            f"Cannot join the hosts at RTD_COORDINATOR={coordinator}: {error}"
            + remedy * (coordinator == "auto")
        ) from None
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # On CPUs, a program from the cache hangs beside one that was compiled afresh.
        jax.config.update("jax_enable_compilation_cache", False)


def _whole_slurm_node() -> dict[str, Any]:
    """Under Slurm, JAX gives each process one GPU, even where it has the node to itself."""
    tasks, nodes, gpus, chosen = (
        os.environ.get(name, "")
        for name in (
            "SLURM_NTASKS",
            "SLURM_STEP_NUM_NODES",
            "CUDA_VISIBLE_DEVICES",
            "JAX_LOCAL_DEVICE_IDS",
        )
    )
    if not (tasks and tasks == nodes and gpus) or chosen:
        return {}
    return {"local_device_ids": list(range(gpus.count(",") + 1))}


def _stated_cluster(coordinator: str) -> dict[str, Any]:
    count, index = (os.environ.get(f"RTD_PROCESS_{name}", "") for name in ("COUNT", "ID"))
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdigit()):
        raise UserError(f"RTD_COORDINATOR must be HOST:PORT or auto, not {coordinator!r}.")
    if not (count.isdigit() and index.isdigit() and int(index) < int(count)):
        raise UserError(
            "With RTD_COORDINATOR=HOST:PORT, set RTD_PROCESS_COUNT to the number of processes and "
            f"RTD_PROCESS_ID to a number below it. They are {count!r} and {index!r}."
        )
    return {
        "coordinator_address": coordinator,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, even for a run that stays on this machine.
        "coordinator_bind_address": coordinator if _is_loopback(host) else None,
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_primary() -> bool:
    """Whether this is the one host that writes."""
    return jax.process_index() == 0


def on_all(condition: bool) -> bool:
    """Whether the condition holds on every host. Every host must call this."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).all())


def on_primary(job: Callable[[], Any]) -> Any:
    """Runs `job` on the primary host while the others wait. Every host must call this.

    All get its result, which must suit JSON, or else its UserError.
    """
    if jax.process_count() == 1:
        return job()
    # A job may take hours, and one collective would time out. So the hosts meet every second.
    # They do so in this thread: on CPUs, collectives from two threads hang.
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(job() if is_primary() else None)
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while True:
        worker.join(1)
        if on_all(outcome.done()):
            break
    if isinstance(error := outcome.exception(), UserError | OSError) and not may_pass(error):
        return _share({"error": str(error)})
    return _share({"result": outcome.result()})


def _share(outcome: dict[str, Any]) -> Any:
    encoded = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(encoded))))
    # Rounded up, since each new size is compiled anew.
    padded = np.zeros(2 ** max(size, 1024).bit_length(), np.uint8)
    padded[: len(encoded)] = encoded
    received = np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)
    outcome = json.loads(received[:size].tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]
