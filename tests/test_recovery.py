"""Runs that are killed, interrupted, or meet a broken disk."""

import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
from runs import (
    RTD,
    assert_identical,
    finish,
    light_arguments,
    logged_step,
    metrics,
    pretrain_arguments,
    saved_state,
    saved_steps,
    started,
    wait_until,
)

import rtd_jax
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.packing import Rows
from rtd_jax.storage.folder import Folder

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("RTD_TEST_KILLS", "3"))
SAVE_EVERY = 25


@pytest.fixture
def half_run(tmp_path, light_run):
    """A copy of the smoke run as it was after its first checkpoint."""
    workdir = shutil.copytree(light_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/20")
    return workdir


def holds(process, workdir):
    lease = workdir / "run.lease"
    return lease.exists() and f"process {process.pid}," in lease.read_text()


def test_a_run_that_is_killed_again_and_again_ends_bit_identical(tmp_path, text_file, rtd):
    text = tmp_path / "short.txt"
    text.write_text("\n\n".join(text_file.read_text().split("\n\n")[:20]))
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    settings = {
        "train_steps": 4 * SAVE_EVERY * KILLS,
        "checkpoint_every_steps": SAVE_EVERY,
        "log_every_steps": 1,
        "evaluation_every_steps": 50,
    }
    assert rtd(*pretrain_arguments(text, unbroken, **settings))[0] == 0
    corpus = Corpus.open(Folder(unbroken / "corpus"))
    epoch = len(Rows(corpus.train, 32, corpus.tokenizer.vocabulary)) / 8
    assert epoch < SAVE_EVERY - 5

    arguments, rng = pretrain_arguments(text, broken, **settings), random.Random(0)
    in_a_save = across_an_epoch = 0
    for kill in range(KILLS):
        saved = max(saved_steps(broken), default=0)
        marker = broken / f"checkpoints/{saved + 2 * SAVE_EVERY}.unfinished"
        with started(RTD + arguments, tmp_path / "log") as process:
            if kill % 3 == 0:  # while it prepares, restores or compiles
                wait_until(lambda: holds(process, broken), process)
                time.sleep(rng.uniform(0, 1))
            elif kill % 3 == 1:
                wait_until(marker.exists, process)
                time.sleep(rng.uniform(0, 0.02))
            else:
                goal = saved + SAVE_EVERY + rng.randrange(SAVE_EVERY - 5, SAVE_EVERY)
                wait_until(lambda: "discriminator" in process.log.read_text(), process)
                wait_until(lambda: logged_step(broken) >= goal, process)  # noqa: B023
        assert process.returncode == -signal.SIGKILL
        in_a_save += kill % 3 == 1 and marker.exists()
        across_an_epoch += (
            max(saved_steps(broken), default=0) // epoch < logged_step(broken) // epoch
        )
    print(f"{KILLS} kills: {in_a_save} aimed inside a save, {across_an_epoch} across an epoch")
    assert in_a_save and across_an_epoch

    assert rtd(*arguments)[0] == 0
    assert_identical(saved_state(broken), saved_state(unbroken))
    assert metrics(broken) == metrics(unbroken)
    left = {path.name for path in (broken / "checkpoints").iterdir()}
    assert left == set(map(str, saved_steps(unbroken)))


def test_a_workdir_in_use_is_refused_and_ctrl_c_saves(tmp_path, text_file, rtd):
    workdir = tmp_path / "run"
    arguments = light_arguments(text_file, workdir, train_steps=10**6, checkpoint_every_steps=10**6)
    with started(RTD + arguments, tmp_path / "log") as process:
        wait_until(lambda: logged_step(workdir) > 0, process)
        status, _, message = rtd(*arguments)
        assert status == 2 and "in use by another run" in message
        process.send_signal(signal.SIGINT)
        output = finish(process, 128 + signal.SIGINT)
    [step] = saved_steps(workdir)
    assert f"saved at step {step}." in output and "Traceback" not in output
    assert saved_state(workdir)["step"] == step


def test_a_damaged_checkpoint_is_set_aside_and_the_run_ends_the_same(
    tmp_path, light_run, text_file, rtd
):
    workdir = shutil.copytree(light_run, tmp_path / "run")
    largest = max((workdir / "checkpoints/20").rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')

    status, _, messages = rtd(*light_arguments(text_file, workdir))
    assert status == 0 and "Checkpoint 20 is damaged" in messages and "from step 10" in messages
    assert (workdir / "checkpoints/20.damaged/manifest.json").exists()
    assert_identical(saved_state(workdir), saved_state(light_run))
    assert metrics(workdir) == metrics(light_run)


def test_a_full_disk_is_one_clear_error_that_keeps_the_last_checkpoint(
    tmp_path, half_run, light_run, text_file, rtd
):
    """A limit on the size of files makes large writes fail part-way, as a full disk does."""
    arguments = light_arguments(text_file, half_run, checkpoint_keep=1)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)); "
    with started(["-c", limit + RTD[1], *arguments], tmp_path / "log") as process:
        output = finish(process, 2)
    assert "Could not save step 20" in output and "Traceback" not in output
    assert saved_steps(half_run) == [10]

    assert rtd(*arguments)[0] == 0
    assert [path.name for path in (half_run / "checkpoints").iterdir()] == ["20"]
    assert_identical(saved_state(half_run), saved_state(light_run))


# Root may write anywhere by the capability CAP_DAC_OVERRIDE, so a child of root gives it up.
WITHOUT_PRIVILEGE = """import ctypes, os, sys
if os.geteuid() == 0:
    assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"""


def test_a_read_only_workdir_is_a_clear_error(tmp_path, half_run, text_file):
    paths = [half_run, *half_run.rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & ~0o222)
    command = ["-c", WITHOUT_PRIVILEGE, *RTD, *light_arguments(text_file, half_run)]
    with started(command, tmp_path / "log") as process:
        output = finish(process, 2)
    for path in paths:
        path.chmod(path.stat().st_mode | 0o200)
    assert "Cannot write in the workdir" in output and "Traceback" not in output
    assert saved_state(half_run)["step"] == 10


def test_many_updates_that_are_not_finite_stop_the_run_with_a_sound_checkpoint(
    half_run, light_run, text_file, rtd, monkeypatch
):
    from rtd_jax.data.order import TrainingBatches

    bad_steps, sound = {11, *range(14, 20)}, TrainingBatches.batch

    def poisoned(self, step, part):
        batch = sound(self, step, part)
        return batch._replace(tokens=batch.tokens + 9999 * (step in bad_steps))

    monkeypatch.setattr(TrainingBatches, "batch", poisoned)
    settings = {"train_max_skipped_steps": 5, "checkpoint_every_steps": 1, "checkpoint_keep": 1}
    status, _, messages = rtd(*light_arguments(text_file, half_run, **settings))
    assert status == 2 and "Step 12 was skipped" in messages
    assert "Stopped at step 19" in messages and "not finite for 5 steps in a row" in messages
    assert metrics(half_run)[-1]["skipped_steps"] == 2 and metrics(half_run)[-1]["loss"] > 0
    assert saved_steps(half_run) == [14]
    assert np.isfinite(rtd_jax.load(half_run).embed("Some text.")).all()
