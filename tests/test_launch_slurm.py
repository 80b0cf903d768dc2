import json
import os
import shlex
import signal
import subprocess
import time

import pytest
from launching import AWKWARD, LAUNCH, Trainer, path_with, python_program, wait_until

pytestmark = pytest.mark.slow

TRAINING = ["pretrain", "--workdir", "runs/one"]


@pytest.fixture
def trainer(tmp_path):
    trainer = Trainer(tmp_path)
    yield trainer
    trainer.release()


@pytest.fixture
def submit(tmp_path, trainer):
    programs = {n: python_program("stand_in_slurm.py", n) for n in ("sbatch", "srun", "scontrol")}
    environment = {
        "PATH": path_with(tmp_path / "bin", programs),
        "STANDIN_SLURM": str(tmp_path),
        "RTD_VENV": str(trainer.venv),
        "RTD_COORDINATOR": "left-over:1",
    }

    def submit(*flags, training=TRAINING, **variables):
        command = [LAUNCH / "slurm.sh", *flags, "--", *training]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=environment | variables, **pipes)

    return submit


def outcome(process):
    output = process.communicate()[0]
    return process.returncode, output


def test_each_node_gets_the_same_arguments_and_its_own_number(submit, trainer):
    assert outcome(submit("--nodes=3", training=TRAINING + AWKWARD)) == (0, "")
    for index in range(3):
        [start] = trainer.starts(f"n{index + 1}")
        assert start["cluster"] == ("n1:21007", "3", str(index))
        assert start["arguments"] == TRAINING + AWKWARD


def test_one_node_joins_no_cluster(submit, trainer):
    outcome(submit())
    assert trainer.starts("n1")[0]["cluster"][0] == ""


def test_a_job_is_requeued_at_every_time_limit_and_keeps_its_log(submit, trainer, tmp_path):
    trainer.plan("n1", *[143] * 5)
    assert outcome(submit())[0] == 0
    log = (tmp_path / "rtd-31007.log").read_text()
    assert log.count("Requeueing") == 5
    assert "start 1" in log and "start 6" in log
    assert json.loads((tmp_path / "sbatch.json").read_text())["signal"] == "TERM@300"


@pytest.mark.parametrize(
    ("endings", "status", "starts"),
    [([2], 2, 1), ([130], 130, 1), ([1, 134], 0, 3), ([1] * 9, 1, 4)],
    ids=["mistake", "stopped", "two crashes", "endless crashes"],
)
def test_only_crashes_are_retried_and_not_for_ever(submit, trainer, endings, status, starts):
    trainer.plan("n2", *endings)
    assert outcome(submit("--nodes=2"))[0] == status
    assert len(trainer.starts("n1")) == starts


def test_a_crash_near_the_time_limit_requeues(submit, trainer, tmp_path):
    trainer.plan("n1", 1)
    assert outcome(submit(SLURM_JOB_END_TIME=str(int(time.time()) + 200)))[0] == 0
    assert (tmp_path / "rtd-31007.log").read_text().count("Requeueing") == 1


def test_a_cancelled_job_does_not_requeue_itself(submit, trainer, tmp_path):
    trainer.plan("n1", "wait 143")
    job = submit()
    wait_until(lambda: trainer.starts("n1"))
    os.kill(int((tmp_path / "batch.pid").read_text()), signal.SIGTERM)
    trainer.release()
    assert outcome(job)[0] == 143
    assert len(trainer.starts("n1")) == 1


def test_the_users_flags_override_the_defaults(submit, tmp_path):
    outcome(submit("--job-name", "my run", "--signal=TERM@900"))
    call = json.loads((tmp_path / "sbatch.json").read_text())
    assert (call["job_name"], call["signal"]) == ("my run", "TERM@900")


def test_a_dry_run_prints_the_command_and_submits_nothing(submit, tmp_path):
    status, output = outcome(submit("--dry-run", training=TRAINING + AWKWARD))
    words = shlex.split(output)
    assert (status, words[0]) == (0, "sbatch")
    assert words[words.index("pretrain") :] == TRAINING + AWKWARD
    assert not (tmp_path / "sbatch.json").exists()


def test_a_missing_workdir_or_environment_is_refused_before_queueing(submit, trainer, tmp_path):
    status, output = outcome(submit(training=["pretrain"]))
    assert status == 2 and "--workdir" in output
    (trainer.venv / "bin/rtd").unlink()
    status, output = outcome(submit())
    assert status == 2 and "worker.sh install" in output
    assert not (tmp_path / "sbatch.json").exists()
