"""An sbatch, srun and scontrol whose nodes are processes on this machine.

sbatch runs the job at once, and again whenever it was requeued. Only flags that the manual pages
of Slurm 22.05 have are taken.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(os.environ["STANDIN_SLURM"])
JOB = "31007"


def parse(flags, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in flags.split():
        action = "store" if flag.endswith("=") else "store_true"
        parser.add_argument(f"--{flag.rstrip('=')}", action=action)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args(words)


def sbatch(words):
    call = parse(
        "job-name= output= open-mode= ntasks-per-node= requeue signal= nodes= gpus-per-node= "
        "cpus-per-task= time= partition=",
        words,
    )
    (FOLDER / "sbatch.json").write_text(json.dumps(vars(call)))
    script = shutil.copy(call.command[0], FOLDER / "slurm_script")
    nodes = call.nodes or "1"
    job = {"SLURM_JOB_ID": JOB, "SLURM_JOB_NUM_NODES": nodes, "SLURM_JOB_NODELIST": f"n[1-{nodes}]"}
    while True:
        with Path(call.output.replace("%j", JOB)).open(call.open_mode[0]) as log:
            shell = subprocess.Popen(
                [script, *call.command[1:]], env=os.environ | job, stdout=log, stderr=log
            )
            (FOLDER / "batch.pid").write_text(str(shell.pid))
            status = shell.wait()
        if not (call.requeue and (FOLDER / "requeued").exists()):
            return status
        (FOLDER / "requeued").unlink()


def srun(words):
    call = parse(
        "ntasks= ntasks-per-node= export= label cpus-per-task= kill-on-bad-exit= wait=", words
    )
    tasks = [
        subprocess.Popen(
            call.command, env=os.environ | {"SLURM_PROCID": str(rank), "HOSTNAME": f"n{rank + 1}"}
        )
        for rank in range(int(call.ntasks))
    ]
    return max(128 - status if status < 0 else status for status in (t.wait() for t in tasks))


def scontrol(words):
    if words == ["requeue", JOB]:
        return (FOLDER / "requeued").touch()
    if words == ["show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]:
        return print(
            *(f"n{n + 1}" for n in range(int(os.environ["SLURM_JOB_NUM_NODES"]))), sep="\n"
        )
    return f"scontrol: invalid keyword: {words}"


if __name__ == "__main__":
    sys.exit({"sbatch": sbatch, "srun": srun, "scontrol": scontrol}[sys.argv[1]](sys.argv[2:]))
