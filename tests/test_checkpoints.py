import asyncio
import json
import shutil
import threading
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from object_store import ObjectStore
from runs import assert_identical

from rtd_jax import UserError
from rtd_jax.checkpoints import saving as module
from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.errors import Unreachable
from rtd_jax.storage import lock
from rtd_jax.storage.folder import Folder


@pytest.fixture(params=["local", "object store"])
def folder(request, tmp_path, bucket):
    return Folder(tmp_path / "checkpoints" if request.param == "local" else f"{bucket}/checkpoints")


def state(step):
    weights = np.random.default_rng(step).normal(size=(64, 64)).astype(np.float32)
    return {"step": np.array(step, np.int32), "params": {"kernel": weights}}


def saved(folder, steps, keep=3, lasting=False):
    checkpoints = Checkpoints(folder, keep)
    for step in steps:
        checkpoints.save(step, state(step), lasting=lasting)
    checkpoints.wait()
    return checkpoints


def put(folder, name, data):
    (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
    (folder.path / name).write_bytes(data)
    folder.push(name)


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_the_newest_are_kept_and_so_are_the_milestones(folder):
    saved(folder, [3], lasting=True)
    checkpoints = saved(folder, range(4, 8), keep=2)
    assert checkpoints.steps() == [3, 6, 7]
    assert {name.split("/")[0] for name in folder.files()} == {"3", "6", "7"}
    assert_identical(checkpoints.read(3), state(3))


def test_harm_to_any_file_is_noticed(folder):
    checkpoints = saved(folder, [1, 2])
    for name in (name for name in folder.files() if name.startswith("2/")):
        original = folder.pull(name).read_bytes()
        for harm in (flip, lambda data: data[: len(data) // 2]):
            put(folder, name, harm(original))
            assert checkpoints.latest_sound(tidy=False) == 1, name
        folder.remove(name)
        assert checkpoints.latest_sound(tidy=False) == 1, name
        put(folder, name, original)
    assert checkpoints.latest_sound(tidy=False) == 2


def test_a_damaged_checkpoint_is_kept_aside_and_its_step_can_be_saved_again(folder, caplog):
    checkpoints = saved(folder, [1])
    for aside in ("2.damaged", "2.damaged+"):
        saved(folder, [2])
        put(folder, "2/_METADATA", b"{}")
        assert checkpoints.latest_sound(tidy=True) == 1
        assert folder.has(f"{aside}/_METADATA") and checkpoints.steps() == [1]
    assert "_METADATA does not match its checksum" in caplog.text


def test_if_all_are_damaged_nothing_is_moved_and_training_does_not_start_over(folder):
    checkpoints = saved(folder, [1])
    put(folder, "1/_METADATA", b"{}")
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.latest_sound(tidy=True)
    assert checkpoints.steps() == [1]


def test_a_save_that_was_cut_short_is_cleared_without_alarm(folder, caplog):
    checkpoints = saved(folder, [1, 2])
    folder.remove("2/manifest.json")
    folder.write("2.unfinished", "")
    assert checkpoints.latest_sound(tidy=True) == 1
    assert all(name.startswith("1/") for name in folder.files())
    assert "damaged" not in caplog.text


def test_saving_goes_on_in_the_background_while_the_step_reuses_the_states_memory(
    tmp_path, monkeypatch
):
    go, close = threading.Event(), ocp.AsyncCheckpointer.close
    monkeypatch.setattr(ocp.AsyncCheckpointer, "close", lambda self: go.wait(60) and close(self))
    checkpoints, weights = Checkpoints(Folder(tmp_path)), jax.numpy.zeros((2048, 2048))
    step = jax.jit(lambda weights: weights + 1, donate_argnums=0)
    weights = step(weights)
    checkpoints.save(1, {"weights": weights})
    for _ in range(20):
        weights = step(weights)
    assert weights[0, 0] == 21 and checkpoints.steps() == []
    go.set()
    checkpoints.wait()
    assert checkpoints.steps() == [1] and (checkpoints.read(1)["weights"] == 1).all()


def test_saving_and_reading_work_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        return saved(Folder(tmp_path), [1]).read(1, "params")

    assert_identical(asyncio.run(cell()), state(1)["params"])


def test_another_runs_checkpoint_is_refused(tmp_path):
    other = {"step": np.array(0), "params": {"kernel": np.zeros((64, 32))}}
    with pytest.raises(UserError, match=r"params/kernel of shape \(64, 32\)"):
        saved(Folder(tmp_path), [1]).restore(1, other, None)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = Folder(tmp_path)
    checkpoints = saved(folder, [1, 2])
    changed = folder.read_json("2/manifest.json") | {"format": module.FORMAT + 1}
    folder.write_json("2/manifest.json", changed)
    assert checkpoints.latest_sound(tidy=False) == 1  # that alone is a flipped bit
    folder.write_json("2/manifest.json", module.sealed(changed))
    with pytest.raises(UserError, match="newer rtd_jax"):
        checkpoints.latest_sound(tidy=True)
    assert checkpoints.steps() == [1, 2]


def test_a_checkpoint_under_another_steps_name_is_not_trusted(tmp_path):
    checkpoints = saved(Folder(tmp_path), [1])
    shutil.copytree(tmp_path / "1", tmp_path / "5")
    assert checkpoints.latest_sound(tidy=False) == 1


@pytest.mark.parametrize("operation", ["info", "ls", "get_file"])
def test_a_store_that_fails_is_never_taken_for_empty(bucket, operation, monkeypatch):
    folder, sound = Folder(f"{bucket}/checkpoints"), getattr(ObjectStore, operation)
    checkpoints = saved(folder, [1, 2])
    folder.write("2.unfinished", "")
    failures = [ConnectionResetError("reset")] * 99

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return sound(*arguments, **options)

    monkeypatch.setattr(ObjectStore, operation, flaky)
    with pytest.raises(Unreachable, match="reset"):
        checkpoints.latest_sound(tidy=True)
    failures.clear()
    assert checkpoints.latest_sound(tidy=True) == 2
    assert checkpoints.steps() == [1, 2]


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)


def test_a_folder_is_held_by_one_run_at_a_time(folder, quick_leases):
    with lock.locked(folder), pytest.raises(UserError, match="in use"), lock.locked(folder):
        pass
    with lock.locked(folder) as check:
        check()


def test_a_dead_runs_lease_expires_and_a_run_that_lost_its_own_stops(bucket, quick_leases):
    folder = Folder(bucket)
    folder.write("run.lock", json.dumps({"owner": "a dead run"}))
    with lock.locked(folder) as check, pytest.raises(UserError, match="taken over"):
        for _ in range(600):
            folder.write("run.lock", json.dumps({"owner": "a later run"}))
            time.sleep(0.1)
            check()
    assert "a later run" in folder.read("run.lock")
