"""Buckets through the real gcsfs and an emulator, and a hub that fails, both on loopback."""

import asyncio
import base64
import errno
import math
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from launching import LAUNCH
from runs import TESTS, assert_identical, light_arguments, wait_until
from word_corpus import make_corpus, stored_documents

from rtd_jax import UserError
from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.cli import process
from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.reading import describe_sources, digest
from rtd_jax.errors import Unreachable
from rtd_jax.hub.downloads import fetch
from rtd_jax.storage import lock
from rtd_jax.storage.folder import Folder, open_store


def test_the_placeholders_of_folders_are_no_files(gcs):
    store, _ = open_store(gcs.url)
    for name in ("run/", "run/inner/", "run/inner/a.txt"):
        store.pipe_file(f"emulated/{name}", b"Some text." * name.endswith(".txt"))
    folder = Folder(f"{gcs.url}/run")
    assert folder.files() == ["inner/a.txt"]
    assert describe_sources([str(folder)], ReadConfig()) == describe_sources(
        [f"{folder}/inner/a.txt"], ReadConfig()
    )
    folder.remove("inner/a.txt")
    folder.require_empty()


@pytest.fixture
def no_pauses(monkeypatch):
    """gcsfs then retries at once."""
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))


def test_a_busy_bucket_is_asked_again(gcs, no_pauses):
    folder = Folder(gcs.url) / "run"
    for use, expected in [
        (lambda: folder.write("a.txt", "text"), None),
        (folder.files, ["a.txt"]),
        (lambda: folder.has("a.txt"), True),
        (lambda: folder.read("a.txt"), "text"),
        (lambda: folder.pull("a.txt").read_text(), "text"),
        (lambda: folder.read_ranges([("a.txt", 1, 3)]), [b"ex"]),
    ]:
        gcs.refusals = 5
        assert use() == expected and not gcs.refusals


def test_a_bucket_that_stays_down_is_neither_empty_nor_the_users_mistake(gcs, no_pauses, rtd):
    (folder := Folder(gcs.url) / "run").write("a.txt", "text")
    gcs.refusals = 10**6
    for use in (folder.files, lambda: folder.has("a.txt"), lambda: folder.write("b.txt", "")):
        with pytest.raises(Unreachable):
            use()
    status, _, message = rtd("report", folder, "--out", f"{folder}/report.html")
    assert status == 1 and "Traceback" not in message


def test_a_deletion_whose_answer_was_lost_is_done(gcs, no_pauses):
    (folder := Folder(gcs.url) / "run").write("a.txt", "text")
    gcs.lost_deletes = 1
    folder.clear()
    assert sum(each.startswith("DELETE") for each in gcs.requests) == 2 and not folder.files()


def test_a_misspelt_bucket_is_named(gcs):
    for use in (Folder("gs://typo/run").files, lambda: Folder("gs://typo/run").write("a", "b")):
        with pytest.raises(UserError, match="There is no bucket gs://typo"):
            use()
    with pytest.raises(UserError, match="There is no bucket gs://typo"):
        describe_sources(["gs://typo/texts"], ReadConfig())


def test_a_remote_files_digest_is_the_local_ones_in_few_requests(gcs, text_file, monkeypatch):
    (folder := Folder(gcs.url) / "texts").write("a.txt", text_file.read_text())
    gcs.requests.clear()
    assert describe_sources([str(folder)], ReadConfig()) == describe_sources(
        [str(text_file)], ReadConfig()
    )
    assert sum("alt=media" in each for each in gcs.requests) == 2  # its start, and all
    monkeypatch.setattr(digest, "_BUDGET", 1)  # so that it is sampled
    assert describe_sources([str(folder)], ReadConfig()) == describe_sources(
        [str(text_file)], ReadConfig()
    )


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setenv("RTD_CACHE_GB", "0")
    monkeypatch.setattr("rtd_jax.storage.folder._BLOCK_BYTES", 50)


def uploaded(local, url):
    remote = Folder(url) / "corpus"
    shutil.copytree(local, remote.path)
    remote.push_all()
    remote.drop_mirror()
    return remote


def test_a_corpus_that_does_not_fit_the_cache_costs_only_the_rows_that_are_read(
    gcs, no_room, tmp_path, monkeypatch
):
    monkeypatch.setattr("rtd_jax.data.preparing.SHARD_VALUES", 100)
    local = make_corpus(tmp_path, [list(range(5, 5 + n)) for n in range(20, 60)])
    remote = uploaded(tmp_path / "corpus", gcs.url)
    starts, stream = np.arange(0, 1700, 61), Corpus.open(remote).train
    gcs.requests.clear()
    assert stream.windows(np.array([0]), 3).tolist() == [[5, 6, 7]]
    assert sum("alt=media" in each for each in gcs.requests) == 1
    np.testing.assert_array_equal(stream.windows(starts, 62), local.train.windows(starts, 62))
    assert len(stream.shards) > 5 and not list(remote.path.glob("*.bin"))


def test_shards_that_a_store_cannot_vouch_for_are_read_through_with_a_heartbeat(
    gcs, no_room, monkeypatch
):
    local, beats = TESTS / "fixtures/corpus-v1", []
    monkeypatch.setattr("rtd_jax.storage.heartbeat.beat", lambda: beats.append(1))
    remote = uploaded(local, gcs.url)
    stream = Corpus.open(remote).train
    documents = stored_documents(stream)
    assert len(beats) == sum(math.ceil(2 * shard.values / 50) for shard in stream.shards)
    assert documents == stored_documents(Corpus.open(Folder(local)).train)
    assert not list(remote.path.glob("*.bin"))


@pytest.mark.parametrize("harm", [lambda x: x[:-1] + b"\x01", lambda x: x[:-2], lambda x: x * 2])
@pytest.mark.parametrize(("store", "version"), [("gcs", 2), ("gcs", 1), ("bucket", 2)])
def test_a_damaged_shard_is_refused_before_any_row_is_read_by_ranges(
    store, version, harm, no_room, tmp_path, request
):
    local = shutil.copytree(TESTS / f"fixtures/corpus-v{version}", tmp_path / "local")
    last = local / Corpus.open(Folder(local)).train.shards[-1].name
    last.write_bytes(harm(last.read_bytes()))
    place = request.getfixturevalue(store)
    stream = Corpus.open(uploaded(local, getattr(place, "url", place))).train
    for _ in range(2):
        with pytest.raises(UserError, match=f"{last.name} is damaged"):
            stream.windows(np.array([0]), 2)


def test_checkpoints_need_no_renaming_of_folders(tmp_path, monkeypatch):
    """As on Cloud Storage FUSE, which by default refuses that."""
    rename = os.rename

    def files_only(source, *arguments, **options):
        if Path(source).is_dir():
            raise OSError(errno.EMFILE, "Too many open files")
        rename(source, *arguments, **options)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only)
    checkpoints, state = Checkpoints(Folder(tmp_path)), {"weights": np.arange(4.0)}
    for step in (1, 2):
        checkpoints.save(step, state)
    checkpoints.wait()
    (tmp_path / "2/manifest.json").write_text("damaged")
    assert checkpoints.latest_sound(tidy=True) == 1 and (tmp_path / "2.damaged").is_dir()
    assert_identical(checkpoints.read(1), state)


def test_cloud_storage_is_asked_for_its_checksums_and_they_are_the_local_ones(gcs, tmp_path):
    local, remote = Folder(tmp_path / "local"), Folder(gcs.url) / "run"
    for folder in (local, remote):
        folder.write("inner/a.txt", "123456789")
    gcs.requests.clear()
    known = base64.b64encode(bytes.fromhex("e3069283")).decode()  # CRC-32C's check value
    assert local.checksums() == remote.checksums() == {"inner/a.txt": known}
    assert not any("alt=media" in each for each in gcs.requests)


@pytest.mark.parametrize(
    ("coordinator", "workdir", "place"),
    [
        ("", "gs://b/run", "/cache/compiled"),
        ("auto", "gs://b/run/", "gs://b/run/compiled"),
        ("auto", "/shared/run", "/shared/run/compiled"),
        ("auto", None, None),
    ],
)
def test_a_cluster_keeps_compiled_programs_where_all_hosts_find_them(
    coordinator, workdir, place, monkeypatch
):
    monkeypatch.setenv("RTD_COORDINATOR", coordinator)
    monkeypatch.setenv("RTD_CACHE_DIR", "/cache")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    process.set_up(workdir)
    assert os.environ.get("JAX_COMPILATION_CACHE_DIR") == place


def test_a_file_system_that_falters_is_not_taken_for_an_empty_workdir_or_a_mistake(
    rtd, light_run, text_file, monkeypatch
):
    def stale(path):
        if str(path).startswith(str(light_run)):
            raise OSError(errno.ESTALE, "Stale file handle")
        return scandir(path)

    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", stale)
    status, _, messages = rtd(*light_arguments(text_file, light_run))
    assert status == 1 and "Try the same command again" in messages


def test_a_run_that_wakes_after_another_has_come_and_gone_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    with lock.locked(Folder(tmp_path)) as check, pytest.raises(UserError, match="taken over"):
        wait_until(lambda: (tmp_path / "run.lease").unlink(missing_ok=True) or check())


def test_a_workdir_is_held_against_nodes_that_its_flock_does_not_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    with lock.locked(Folder(tmp_path)):
        monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(lock.socket, "gethostname", lambda: "another-node")
        with pytest.raises(UserError, match="in use"), lock.locked(Folder(tmp_path)):
            pass


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [(429, Unreachable, 3), (503, Unreachable, 3), (404, UserError, 1)],
)
def test_a_hub_that_is_busy_is_tried_again_and_is_not_the_users_mistake(
    status, error, tries, tmp_path, monkeypatch
):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

    asked, download = [], huggingface_hub.snapshot_download
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def from_loopback(name, **options):
            endpoint = f"http://127.0.0.1:{server.server_port}"
            return download(name, endpoint=endpoint, cache_dir=tmp_path, token=False, **options)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", from_loopback)
        monkeypatch.setattr("rtd_jax.hub.downloads._RETRY_SECONDS", (0, 0))
        with pytest.raises(error, match=str(status)):
            fetch("me/model")
        server.shutdown()
    assert len(asked) == tries


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('echo 1 >"$RTD_HEARTBEAT"; kill -STOP $$', -9),
        ('sleep 1.6; echo 1 >"$RTD_HEARTBEAT"; : >"$RTD_HEARTBEAT"; exit 7', 7),
        ('for n in {1..16}; do echo $n >"$RTD_HEARTBEAT"; sleep 0.1; done', 0),
    ],
    ids=["frozen", "not yet training", "training"],
)
@pytest.mark.slow
def test_only_a_run_whose_steps_have_stopped_is_killed(script, status):
    command, variables = [LAUNCH / "watch.sh", "bash", "-c", script], {"RTD_STALL_SECONDS": "1"}
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=240)
    assert (ended.returncode, b"made no step" in ended.stderr) == (status, status < 0)


@pytest.mark.slow
def test_a_run_beats_while_it_trains_and_notes_its_versions(rtd, text_file, tmp_path, monkeypatch):
    beats, save, workdir = [], Checkpoints.save, tmp_path / "run"
    monkeypatch.setenv("RTD_HEARTBEAT", str(heart := tmp_path / "heart"))
    monkeypatch.setattr(
        Checkpoints, "save", lambda *x, **y: [beats.append(heart.read_text()), save(*x, **y)]
    )
    assert rtd(*light_arguments(text_file, workdir))[0] == 0
    assert all(beats) and len(beats) == 2 and not heart.read_text()

    versions = workdir / "rtd-versions.txt"
    assert f"\nnumpy=={np.__version__}\n" in versions.read_text()
    versions.write_text("jax==0.1\n")
    assert "began with jax 0.1" in rtd(*light_arguments(text_file, workdir))[2]
    assert versions.read_text() == "jax==0.1\n"
