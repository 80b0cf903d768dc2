"""A `gcloud compute tpus tpu-vm` whose workers are folders and processes on this machine.

It keeps one VM in the folder $STANDIN_CLOUD, and takes only flags that the generally available
commands of Google Cloud SDK 528 have.
"""

import argparse
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

FLAGS = {  # those that end in = take a value
    "create": "accelerator-type= version= spot preemptible reserved network= service-account= "
    "scopes= labels= internal-ips",
    "list": "filter=",
    "delete": "async",
    "ssh": "worker= command= ssh-flag= internal-ip",
    "scp": "worker= recurse compress scp-flag= internal-ip",
}
COMMON_FLAGS = "zone= project= format= quiet"
POSITIONALS = {"list": [], "scp": ["source", "destination"]}


class Cloud:
    def __init__(self, folder):
        self.folder = Path(folder)

    def read(self, name, default=None):
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else default

    def write(self, name, value):
        scratch = self.folder / f"{name}.{os.getpid()}"
        scratch.write_text(json.dumps(value))
        scratch.replace(self.folder / f"{name}.json")

    def homes(self):
        return sorted(self.folder.glob("worker-*"))

    def create(self, name):
        for index in range(len(self.read("environments"))):
            (self.folder / f"worker-{index}").mkdir(exist_ok=True)
        self.write("vm", {"name": name, "state": "READY"})

    def set_state(self, state):
        self.write("vm", (vm := self.read("vm")) and vm | {"state": state})

    def kill_trainers(self):
        for pid in self.folder.glob("worker-*/*/runs/.worker-*/pid"):
            with suppress(FileNotFoundError), pid.with_name("lock").open() as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # so the process lives, and the number is still its own
                    with suppress(ProcessLookupError):
                        os.killpg(int(pid.read_text()), signal.SIGKILL)
                    fcntl.flock(lock, fcntl.LOCK_SH)

    def preempt(self):
        self.set_state("PREEMPTED")
        self.kill_trainers()

    def delete(self):
        self.set_state("DELETING")
        self.kill_trainers()
        for home in self.homes():
            shutil.rmtree(home, ignore_errors=True)
        self.write("vm", None)

    def calls(self, verb):
        path = self.folder / "calls.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [call for call in map(json.loads, lines) if call["verb"] == verb]

    def ssh(self, command, homes):
        """Like ssh, it gives the command to a shell as text, and none of the caller's variables."""
        shells = [
            subprocess.Popen(
                ["bash", "-c", command],
                cwd=home,
                env={"HOME": str(home), "HOSTNAME": home.name} | environment,
                start_new_session=True,
            )
            for home, environment in zip(homes, self.read("environments"), strict=False)
        ]
        return max(shell.wait() for shell in shells)


def parse(words):
    if words[:3] != ["compute", "tpus", "tpu-vm"]:
        sys.exit(f"ERROR: the stand-in has no command {words}")
    parser = argparse.ArgumentParser(prog="gcloud", allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, flags in FLAGS.items():
        sub = verbs.add_parser(verb, allow_abbrev=False)
        for positional in POSITIONALS.get(verb, ["name"]):
            sub.add_argument(positional)
        for flag in f"{flags} {COMMON_FLAGS}".split():
            action = "store" if flag.endswith("=") else "store_true"
            required = flag in ("zone=", "version=")
            sub.add_argument(f"--{flag.rstrip('=')}", action=action, required=required)
    return parser.parse_args(words[3:])


def main():
    cloud, call = Cloud(os.environ["STANDIN_CLOUD"]), parse(sys.argv[1:])
    with (cloud.folder / "calls.jsonl").open("a") as calls:
        print(json.dumps(vars(call)), file=calls)
    if errors := cloud.read(f"{call.verb}-errors"):
        cloud.write(f"{call.verb}-errors", errors[1:])
        sys.exit(f"ERROR: {errors[0]}")

    vm = cloud.read("vm")
    if call.verb == "list":
        assert call.format == "value(name.basename(),state)"
        print("pod-of-another\tREADY" + (f"\n{vm['name']}\t{vm['state']}" if vm else ""))
        return 0
    if call.verb == "create":
        return "ERROR: ALREADY_EXISTS" if vm else cloud.create(call.name)
    if not vm or vm["name"] != (call.destination[:-1] if call.verb == "scp" else call.name):
        return "ERROR: NOT_FOUND"
    if call.verb == "delete":
        return cloud.delete() if call.quiet else "ERROR: a prompt got no answer"
    if vm["state"] != "READY":
        return f"ERROR: the TPU is {vm['state']}"

    homes = cloud.homes() if call.worker == "all" else cloud.homes()[:1]
    if call.verb == "ssh":
        print("SSH: Attempting to connect...", file=sys.stderr)
        return cloud.ssh(call.command, homes)
    for home in homes:
        shutil.copy(call.source, home)
    return 0


if __name__ == "__main__":
    sys.exit(main())
