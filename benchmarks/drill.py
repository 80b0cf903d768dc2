"""Puts a run of two processes on an emulated bucket through mixed faults, and checks its weights.

    python benchmarks/drill.py [--faults 20] [--seed 0]

The faults are a kill, a kill while a checkpoint is being written, a frozen process, a spell of
503s, and a replaced machine, which loses both processes and their disks. The script restarts the
run as a launcher would. It fails if rtd ever ends with status 2, ends with no fault to explain it,
or does not resume from a recent checkpoint. At the end, every array must equal that of an unbroken
run, bit for bit. Everything stays on loopback. It needs two free cores.
"""

import argparse
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from bucket import Bucket, emulated_bucket

from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.storage.folder import Folder

ROOT = Path(__file__).absolute().parents[1]
KINDS = ("kill", "kill in a save", "freeze", "503s", "new machine")
STEPS_PER_FAULT, STEPS_PER_SAVE, PATIENCE = 60, 20, 600
# A dead run's lease is given up after 3 s, not 30.
RTD = "import rtd_jax.storage.lock as lock; lock.RENEW_SECONDS = 1; import rtd_jax.__main__"


class Hosts:
    def __init__(self, scratch: Path, workdir: str, steps: int) -> None:
        self.scratch, self.processes = scratch, []
        self.struck, self.reached = False, 0  # since the last start; in any earlier one
        settings = [f"train.steps={steps}", "parallel.mode=fsdp", "log.every_steps=5"]
        settings += ["evaluation.every_steps=1000", f"checkpoint.every_steps={STEPS_PER_SAVE}"]
        settings += ["objective.name=mlm", "model.dropout=0"]  # which compiles fastest
        self.command = [ROOT / "launch/watch.sh", sys.executable, "-c", RTD, "pretrain"]
        self.command += [
            "--config=smoke:cpu",
            f"--data={Bucket.url}/corpus",
            f"--workdir={workdir}",
        ]
        self.command += [f"--set={each}" for each in settings]

    def start(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.processes = []
        for host in range(2):
            own = {"RTD_PROCESS_ID": str(host), "RTD_CACHE_DIR": str(self.scratch / f"disk{host}")}
            cluster = {
                "RTD_COORDINATOR": address,
                "RTD_PROCESS_COUNT": "2",
                "RTD_STALL_SECONDS": "45",
            }
            with (self.scratch / f"log{host}").open("w") as log:
                variables = os.environ | own | cluster
                self.processes.append(
                    subprocess.Popen(self.command, stdout=log, stderr=log, env=variables)
                )

    def logs(self) -> str:
        return "".join((self.scratch / f"log{host}").read_text() for host in range(2))

    def step(self) -> int:
        return max(map(int, re.findall(r"^step (\d+)/", self.logs(), re.MULTILINE)), default=0)

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def check_resume(self) -> None:
        """A run that began anew would end with the right weights too. One save may be lost."""
        logs = self.logs()
        resumed = max(map(int, re.findall(r"Resuming from step (\d+)", logs)), default=0)
        if "damaged" in logs or (self.step() and resumed < self.reached - 2 * STEPS_PER_SAVE):
            sys.exit(f"The run had reached step {self.reached}, and lost its work:\n{logs}")

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Once one process has ended badly, the other is ended too, and both start again."""
        deadline = time.monotonic() + PATIENCE
        while True:
            if 2 in self.statuses() or time.monotonic() > deadline:
                sys.exit(f"The run gave up or made no headway:\n{self.logs()}")
            if any(self.statuses()):
                if not self.struck:
                    sys.exit(f"The run ended for no reason:\n{self.logs()}")
                self.stop()
                self.check_resume()
                self.struck, self.reached = False, max(self.reached, self.step())
                self.start()
            elif condition():
                return self.check_resume()
            time.sleep(0.01)


def strike(kind: str, hosts: Hosts, bucket: Bucket, draw: random.Random) -> None:
    victim = draw.randrange(2)
    hosts.struck = kind != "503s"  # which are few enough to be ridden out
    if kind == "503s":
        bucket.refusals, bucket.lost_deletes = draw.randint(3, 8), 2
    elif kind == "new machine":
        hosts.stop()
        for disk in hosts.scratch.glob("disk*"):
            shutil.rmtree(disk)
    elif kind == "freeze":  # nobody steps in: the run's own means must notice
        hosts.processes[victim].send_signal(signal.SIGSTOP)
        deadline = time.monotonic() + PATIENCE
        while not any(hosts.statuses()):
            if time.monotonic() > deadline:
                sys.exit("Nothing noticed the frozen process.")
            time.sleep(0.1)
    else:
        seen = len(bucket.requests)
        if kind == "kill in a save":
            hosts.run_until(lambda: any("ocdbt.process" in x for x in bucket.requests[seen:]))
        hosts.processes[victim].kill()
        hosts.processes[victim].wait()


def final_state(workdir: str) -> dict:
    checkpoints = Checkpoints(Folder(workdir) / "checkpoints")
    return checkpoints.read(checkpoints.latest_sound(tidy=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, steps = random.Random(arguments.seed), STEPS_PER_FAULT * (arguments.faults + 2)
    faults = draw.sample((KINDS * arguments.faults)[: arguments.faults], arguments.faults)

    with emulated_bucket() as bucket, tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.update(
            bucket.environment, RTD_CACHE_DIR=str(scratch / "own"), JAX_PLATFORMS="cpu"
        )
        import fsspec.config

        fsspec.config.set_conf_env(fsspec.config.conf)  # it was imported before the token was set
        rtd = [sys.executable, "-m", "rtd_jax"]
        tokenizer = ["tokenizer", ROOT / "docs", "--out", scratch / "tokens", "--vocab-size=512"]
        corpus = [
            "prepare",
            ROOT / "docs",
            "--out",
            f"{bucket.url}/corpus",
            "--tokenizer",
            scratch / "tokens",
        ]
        for command in (tokenizer, corpus):
            subprocess.run([*rtd, *command], check=True, capture_output=True)

        for workdir, planned in [(str(scratch / "unbroken"), []), (f"{bucket.url}/run", faults)]:
            hosts = Hosts(scratch, workdir, steps)
            hosts.start()
            try:
                for number, kind in enumerate(planned, 1):
                    due = number * STEPS_PER_FAULT - draw.randrange(STEPS_PER_SAVE)
                    hosts.run_until(lambda due=due, hosts=hosts: hosts.step() >= due)
                    print(f"Fault {number}, at step {hosts.step()}: {kind}", flush=True)
                    strike(kind, hosts, bucket, draw)
                hosts.run_until(lambda hosts=hosts: hosts.statuses() == [0, 0])
            finally:
                hosts.stop()
        states = final_state(str(scratch / "unbroken")), final_state(f"{bucket.url}/run")

    same = jax.tree.leaves(jax.tree.map(np.array_equal, *states))
    print(f"After {len(faults)} faults in {steps} steps, {sum(same)} of {len(same)} arrays agree.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
