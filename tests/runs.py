"""Starting real `rtd` processes, and reading what a run left behind."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np

from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.storage.folder import Folder

PATIENCE = 240  # seconds; only a hang takes this long
TESTS = Path(__file__).parent
RTD = ["-c", "import sys, object_store; from rtd_jax.cli import main; sys.exit(main())"]
# For tests of the loop and its processes: this compiles in a third of the time that RTD takes.
LIGHT = {"objective_name": "mlm", "model_dropout": 0}


def pretrain_arguments(data, workdir, **settings):
    """A keyword `train_steps` stands for the setting `train.steps`."""
    changes = [f"--set={key.replace('_', '.', 1)}={value}" for key, value in settings.items()]
    return ["pretrain", "--config=smoke", f"--data={data}", f"--workdir={workdir}", *changes]


light_arguments = partial(pretrain_arguments, **LIGHT)


@contextmanager
def started(arguments, log, **environment):
    """A Python process that writes to `log`, and does not outlive the block."""
    variables = (
        os.environ | {"PYTHONPATH": str(TESTS)} | {k: str(v) for k, v in environment.items()}
    )
    with log.open("w") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
    process.log = log
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def two_hosts(arguments, folder, **environment):
    """Two processes that join each other on loopback. Each has a cache of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment |= {"RTD_COORDINATOR": address, "RTD_PROCESS_COUNT": 2}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started(
                    arguments,
                    folder / f"host{host}.log",
                    RTD_PROCESS_ID=host,
                    RTD_CACHE_DIR=folder / f"cache{host}",
                    **environment,
                )
            )
            for host in range(2)
        ]


def finish(process, status=0):
    """Waits for the process, checks how it ended, and gives its output."""
    assert process.wait(PATIENCE) == status, process.log.read_text()
    return process.log.read_text()


def wait_until(condition, *processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for process in processes:
            assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.005)


def saved_steps(workdir):
    return Checkpoints(Folder(workdir) / "checkpoints").steps()


def saved_state(workdir, step=None):
    checkpoints = Checkpoints(Folder(workdir) / "checkpoints")
    return checkpoints.read(step or checkpoints.latest_sound(tidy=False))


def logged_step(workdir):
    """The last step in a record that is being written."""
    with suppress(FileNotFoundError, IndexError):
        return json.loads(Folder(workdir).read("metrics.jsonl").split("\n")[-2])["step"]
    return 0


def metrics(workdir):
    """Every line, which must be whole, without what depends on the clock."""
    lines = map(json.loads, Folder(workdir).read("metrics.jsonl").splitlines())
    return [
        {k: v for k, v in line.items() if k not in ("time", "tokens_per_second")} for line in lines
    ]


def assert_identical(tree, other):
    def check(path, ours, theirs):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), path

    jax.tree.map_with_path(check, tree, other)
