"""One run at a time in a workdir, with no lock that outlives its run."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

_NAME = "run.lock"
RENEW_SECONDS = 10.0  # a lease that misses three renewals belongs to a dead run


@contextmanager
def locked(folder: Folder) -> Iterator[Callable[[], None]]:
    """Holds the workdir. Yields a check that raises if another run has since taken it over."""
    if not folder.remote:
        folder.path.mkdir(parents=True, exist_ok=True)
        with (folder.path / _NAME).open("a") as file:
            if _flock(file.fileno(), folder):  # the system frees it when the process dies
                yield lambda: None
                return
    with _leased(folder) as check:
        yield check


def _flock(descriptor: int, folder: Folder) -> bool:
    """False where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            return False
        raise
    return True


@contextmanager
def _leased(folder: Folder) -> Iterator[Callable[[], None]]:
    """A file that its holder keeps rewriting. It needs no lock, and no clock that hosts share."""
    if lease := _read(folder):
        log.info(f"Waiting up to {3 * RENEW_SECONDS:.0f} s to see if {folder} is still in use.")
        for _ in range(30):
            time.sleep(RENEW_SECONDS / 10)
            if not (now := _read(folder)):
                break
            if now != lease:
                raise _in_use(folder)

    owner = f"{socket.gethostname()}, process {os.getpid()}, {uuid.uuid4().hex}"
    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        folder.write(_NAME, json.dumps({"owner": owner, "renewed": time.time()}))

    def is_ours() -> bool:
        lease = _read(folder)
        return not lease or owner in lease

    def keep_renewing() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception):  # if the next renewal gets through, it checks again
                if not is_ours():
                    lost.set()
                    return
                renew()

    def check() -> None:
        if lost.is_set():
            raise UserError(f"Another run has taken over {folder}, so this one stops.")

    renew()
    time.sleep(RENEW_SECONDS / 10)  # of two runs that start together, the later writer goes on
    if not is_ours():
        raise _in_use(folder)
    renewals = threading.Thread(target=keep_renewing, daemon=True)
    renewals.start()
    try:
        yield check
    finally:
        released.set()
        renewals.join()
        if is_ours():
            folder.remove(_NAME)


def _read(folder: Folder) -> str:
    try:
        return folder.read(_NAME)
    except FileNotFoundError:
        return ""


def _in_use(folder: Folder) -> UserError:
    return UserError(f"{folder} is in use by another run. Stop that run, or use another --workdir.")
