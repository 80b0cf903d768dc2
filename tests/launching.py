"""What the launchers' tests share: stand-in programs, and a trainer that only pretends."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parent
LAUNCH = TESTS.parent / "launch"
AWKWARD = ["two  spaces", "it's", '"$HOME" `id` $(id)', "a\\b;c&d|*", "~", "", "şu\nsatır\n"]

# It notes how it was started, then does what its host's plan says for this start.
TRAINER = """
mkdir -p "$records/$HOSTNAME" && cd "$records/$HOSTNAME"
start=$(($(ls | wc -l) + 1))
plan=$(sed -n "${start}p" "../$HOSTNAME.plan" 2>/dev/null)
trap 'echo "saved on start $start"; exit 143' TERM
printf '%s\\0' "${RTD_COORDINATOR-}" "${RTD_PROCESS_COUNT-}" "${RTD_PROCESS_ID-}" "${NOTE-}" \\
  "$@" >.noting && mv .noting "$start"
echo "start $start"
while [[ $plan == wait* && ! -e ../release && ! -e ../release-$HOSTNAME ]]; do sleep 0.05; done
exit $((${plan#wait} + 0))
"""


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


def python_program(file, *words):
    return f'exec {shlex.join([sys.executable, "-IS", str(TESTS / file), *words])} "$@"'


def path_with(folder, programs):
    """A PATH on which these stand-ins hide any real programs of the same names."""
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    for name, script in programs.items():
        write_program(folder / name, script)
        assert shutil.which(name, path=path) == str(folder / name)
    return path


def wait_until(condition):
    deadline = time.monotonic() + 300  # only so that a broken launcher cannot hang the suite
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Trainer:
    """A stand-in for rtd, in the environment `venv`."""

    def __init__(self, folder):
        self.venv, self.records = folder / "venv", folder / "records"
        self.records.mkdir()
        write_program(self.venv / "bin/rtd", f"records={shlex.quote(str(self.records))}{TRAINER}")
        # It is asked only for the versions that a run began with.
        write_program(self.venv / "bin/python", f"cat {self.records}/versions 2>/dev/null || true")

    def plan(self, host, *endings):
        """One exit status for each start, and then 0. "wait" before one holds it until released."""
        (self.records / f"{host}.plan").write_text("".join(f"{each}\n" for each in endings))

    def release(self, host=None):
        (self.records / (f"release-{host}" if host else "release")).touch()

    def starts(self, host):
        starts = []
        for path in sorted(self.records.glob(f"{host}/[0-9]*")):
            coordinator, count, index, note, *arguments = path.read_text().split("\0")[:-1]
            starts.append(
                {"cluster": (coordinator, count, index), "note": note, "arguments": arguments}
            )
        return starts
