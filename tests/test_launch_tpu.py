import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from launching import (
    AWKWARD,
    LAUNCH,
    Trainer,
    path_with,
    python_program,
    wait_until,
    write_program,
)
from stand_in_gcloud import Cloud, parse

from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.storage.folder import Folder

pytestmark = pytest.mark.slow

HOSTS = ("worker-0", "worker-1")
TRAINING = ["pretrain", "--workdir", "standin://bucket/run"]
SPOT = ["--type", "v5litepod-16", "--spot"]

# It "installs" by copying the stand-in trainer, and notes what it was asked for.
UV = """
echo "$*" >>"$HOME/uv-calls"
[[ ! -e $STANDIN_VENV/broken ]] || { echo "No solution found" >&2; exit 1; }
[[ $1 != venv ]] || cp -r "$STANDIN_VENV" "${!#}"
"""


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path)


@pytest.fixture
def cloud(tmp_path, trainer):
    cloud = Cloud(tmp_path / "cloud")
    programs = {"gcloud": python_program("stand_in_gcloud.py"), "uv": UV}
    cloud.path = path_with(cloud.folder / "bin", programs)
    cloud.write("environments", [{"PATH": cloud.path, "STANDIN_VENV": str(trainer.venv)}] * 2)
    yield cloud
    cloud.delete()


class Launcher:
    def __init__(self, cloud, log, words):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [LAUNCH / "tpu_vm.sh", *words],
                env={"PATH": cloud.path, "STANDIN_CLOUD": str(cloud.folder)},
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output
        return self

    def until_shown(self, *texts):
        return self.until(lambda: all(text in self.output for text in texts))

    def ends(self, status, *texts):
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.output
        return self.until_shown(*texts)


@pytest.fixture
def launch(tmp_path, cloud):
    launchers = []

    def launch(action, *flags, training=TRAINING):
        words = [action, "pod", "--zone", "a-zone", "--poll=0.05", *flags, "--", *training]
        launchers.append(Launcher(cloud, tmp_path / f"launcher-{len(launchers)}.log", words))
        return launchers[-1]

    yield launch
    for launcher in launchers:
        if launcher.process.poll() is None:
            os.killpg(launcher.process.pid, signal.SIGTERM)
            launcher.process.wait()


@pytest.fixture
def training(launch, trainer):
    """Starts a run whose first attempt goes on until something ends it."""

    def training(*flags, **arguments):
        for host in HOSTS:
            trainer.plan(host, "wait")
        return launch("run", *flags, **arguments).until_shown(*(f"{h}: start 1" for h in HOSTS))

    return training


def test_a_run_creates_installs_and_starts_every_worker_with_the_same_words(launch, cloud, trainer):
    flags = ["--project=ours", "--create-flag", "--labels=a=b c", "--env", f"NOTE={AWKWARD}"]
    launch("run", *SPOT, *flags, training=TRAINING + AWKWARD).ends(0, "finished", "pod is billed")
    [call] = cloud.calls("create")
    assert (call["accelerator_type"], call["version"]) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert (call["spot"], call["project"], call["labels"]) == (True, "ours", "a=b c")
    for home in cloud.homes():
        assert trainer.starts(home.name) == [
            {"cluster": ("auto", "", ""), "note": str(AWKWARD), "arguments": TRAINING + AWKWARD}
        ]
        assert (home / "uv-calls").read_text().endswith(f"{home}/rtd_jax_launch[tpu]\n")
        assert (home / "rtd_jax_launch/configs/smoke.py").is_file()
    launch("logs").ends(0, "worker-0: start 1", "worker-1: start 1")
    launch("status").ends(0, "pod is READY.\nexit 0\nexit 0")
    launch("delete").ends(0)
    launch("status").ends(0, "pod is ABSENT.")


@pytest.mark.parametrize("loss", ["preempt", "delete"])
def test_a_lost_spot_vm_is_replaced_however_long_that_takes(training, cloud, trainer, loss):
    run = training(*SPOT, "--delete", "--retries=0")
    cloud.write("list-errors", ["the network is down"])
    cloud.write("create-errors", ["internal error", "quota exceeded"])
    getattr(cloud, loss)()
    run.ends(0, "worker-1: start 2")
    assert len(cloud.calls("create")) == 4
    assert cloud.read("vm") is None


def test_a_deleted_vm_that_was_not_spot_stays_deleted(training, cloud):
    run = training("--type=v4-16")
    cloud.delete()
    run.ends(2, "has been deleted")
    assert [call["spot"] for call in cloud.calls("create")] == [False]


def test_a_vm_whose_disk_holds_the_workdir_is_never_replaced(training, cloud):
    run = training("--type=v4-8", training=["pretrain", "--workdir=runs/one"])
    cloud.set_state("TERMINATED")
    run.ends(2, "Warning", "its disk holds the workdir")
    assert not cloud.calls("delete")


def test_a_vm_made_by_someone_else_is_used_but_not_replaced(training, cloud):
    cloud.create("pod")
    run = training()
    cloud.preempt()
    run.ends(2, "pod is PREEMPTED", "--type")
    assert not cloud.calls("create") and not cloud.calls("delete")


def test_a_first_creation_waits_for_capacity_but_not_for_a_mistake(launch, cloud):
    cloud.write("create-errors", ["There is no more capacity in the zone", "no such type"])
    launch("run", *SPOT).ends(2, "no such type", "cannot create")
    assert len(cloud.calls("create")) == 2


def test_a_crash_of_one_worker_restarts_all_together(launch, trainer):
    trainer.plan("worker-0", "wait")
    trainer.plan("worker-1", "wait 1")
    run = launch("run", *SPOT).until_shown("worker-0: start 1")
    trainer.release("worker-1")
    run.ends(0, "worker-0: saved on start 1", "broke off")
    assert [len(trainer.starts(host)) for host in HOSTS] == [2, 2]
    assert run.output.count("worker-1: start 1") == 1


def test_crashes_are_not_retried_for_ever(launch, trainer, cloud):
    trainer.plan("worker-1", *[1] * 9)
    launch("run", *SPOT, "--retries=1", "--delete").ends(1, "Giving up")
    assert len(trainer.starts("worker-1")) == 2
    assert cloud.read("vm") is None


def test_a_users_mistake_is_not_retried_and_the_other_workers_are_stopped(launch, trainer):
    trainer.plan("worker-0", "wait")
    trainer.plan("worker-1", 2)
    launch("run", *SPOT).ends(2, "refused")
    assert "running" not in launch("status").ends(0).output
    assert len(trainer.starts("worker-1")) == 1


def test_a_failed_installation_is_shown_and_starts_nothing(launch, trainer):
    (trainer.venv / "broken").touch()
    launch("run", *SPOT, "--retries=0").ends(1, "No solution found", "pod is billed")
    assert not trainer.starts("worker-0")


def test_stop_saves_and_the_run_does_not_start_again(training, launch, trainer):
    run = training(*SPOT)
    launch("stop").ends(0)
    run.ends(0, "was stopped")
    launch("logs").ends(0, "worker-0: saved on start 1", "worker-1: saved on start 1")
    assert len(trainer.starts("worker-0")) == 1
    launch("run", *SPOT).ends(0, "worker-0: start 2")


def test_training_outlives_ctrl_c_and_only_the_same_command_rejoins_it(training, launch, trainer):
    run = training(*SPOT)
    os.killpg(run.process.pid, signal.SIGINT)
    run.ends(130, "Training goes on")
    launch("run", *SPOT, training=[*TRAINING, "--set=seed=1"]).ends(2, "another command")
    again = launch("run", *SPOT).until_shown("Rejoining")
    trainer.release()
    again.ends(0, "finished")
    assert len(trainer.starts("worker-0")) == 1


def test_a_repeated_start_begins_no_second_trainer(training, cloud, trainer):
    training(*SPOT)
    [start] = [call["command"] for call in cloud.calls("ssh") if " start " in call["command"]]
    assert cloud.ssh(start, cloud.homes()) == 0
    assert len(trainer.starts("worker-0")) == 1


def test_a_dry_run_prints_commands_that_gcloud_takes_and_runs_none(launch, cloud):
    run = launch("run", *SPOT, "--delete", "--dry-run").ends(0)
    lines = [shlex.split(line) for line in run.output.splitlines() if line.startswith("gcloud")]
    verbs = [parse(words[1:]).verb for words in lines]
    assert list(dict.fromkeys(verbs)) == ["create", "scp", "ssh", "delete"]
    for action in ("status", "logs", "stop", "delete"):
        launch(action, "--dry-run").ends(0, "gcloud compute tpus tpu-vm")
    assert not (cloud.folder / "calls.jsonl").exists()


def test_the_stand_in_refuses_a_flag_that_gcloud_lacks(launch):
    launch("run", *SPOT, "--create-flag=--runtime-version=1").ends(2, "unrecognized arguments")


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        (SPOT, ["pretrain", "--workdir", "runs/one"], "lost with the VM"),
        (["--delete"], ["pretrain", "--workdir=runs/one"], "lost with the VM"),
        (SPOT, [], "give the arguments of rtd"),
        (["--type=tpu7x-8"], TRAINING, "give --version"),
        (["--config", "small"], TRAINING, "no option --config"),
        (["--type"], TRAINING, "--type needs a value"),
        (["--env", "NOTE"], TRAINING, "NAME=VALUE"),
        (["--retries", "many"], TRAINING, "whole number"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(launch, cloud, flags, arguments, message):
    launch("run", *flags, training=arguments).ends(2, message)
    assert not (cloud.folder / "calls.jsonl").exists()


def test_two_real_workers_resume_on_a_new_vm_after_a_preemption(launch, cloud, tmp_path, text_file):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {
        "PATH": cloud.path,
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": os.environ["XLA_FLAGS"],
        "RTD_CACHE_DIR": str(tmp_path / "cache"),
        "RTD_COORDINATOR": coordinator,
        "RTD_PROCESS_COUNT": "2",
    }
    cloud.write("environments", [shared | {"RTD_PROCESS_ID": index} for index in "01"])
    # Whatever the launcher passes, the real program must not go looking for a cluster.
    write_program(
        tmp_path / "real/bin/rtd",
        f"[[ $RTD_COORDINATOR == {coordinator} ]] || exit 2\n"
        f'exec {shlex.quote(str(Path(sys.executable).with_name("rtd")))} "$@"',
    )
    workdir = tmp_path / "a run"
    arguments = ["pretrain", "--config=smoke", f"--data={text_file}", f"--workdir={workdir}"]
    # The one evaluation is compiled before the last save, which leaves ample time to preempt.
    arguments += ["--set=checkpoint.every_steps=5", "--set=evaluation.every_steps=20"]
    arguments += ["--set=objective.name=mlm", "--set=model.dropout=0"]  # which compile sooner
    flags = [*SPOT, "--mounted-workdir", f"--env=RTD_VENV={tmp_path}/real", "--poll=1", "--delete"]

    run = launch("run", *flags, training=arguments)
    run.until(lambda: Checkpoints(Folder(workdir / "checkpoints")).steps())
    cloud.preempt()
    run.ends(0, "resume on a new VM", "Resuming from step")

    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["split"] == "train"] == [5, 10, 15, 20]
    assert len(cloud.calls("create")) == 2
    assert cloud.read("vm") is None


def test_a_new_vm_gets_the_versions_that_the_run_began_with(launch, cloud, trainer):
    (trainer.records / "versions").write_text("jax==0.1\n")
    launch("run", *SPOT).ends(0)
    for home in cloud.homes():
        assert "--constraint versions" in (home / "uv-calls").read_text().splitlines()[-1]
        assert next(home.glob("*/runs/.worker-*/versions")).read_text() == "jax==0.1\n"


def test_an_expired_login_ends_the_watch_and_a_lost_network_does_not(training, cloud):
    launcher = training(*SPOT)
    advice = (
        "There was a problem refreshing your current auth tokens: {} Please run: gcloud auth login"
    )
    cloud.write("list-errors", [advice.format("Max retries exceeded with url: /token")] * 2)
    launcher.until(lambda: launcher.output.count("pod is out of reach") == 2)
    cloud.write("list-errors", [advice.format("Reauthentication failed.")] * 9)
    launcher.ends(1, "login has expired", "pod is billed")


def test_a_vm_that_ssh_has_lost_is_given_up_and_deleted_at_a_second_try(training, cloud):
    launcher = training(*SPOT, "--retries=0", "--delete", "--poll=0")
    cloud.write("delete-errors", ["The service is unavailable"])
    cloud.write("ssh-errors", ["Permission denied (publickey)"] * 99)
    launcher.ends(1, "Cannot reach every worker", "Giving up")
    assert cloud.read("vm") is None and len(cloud.calls("delete")) == 2
