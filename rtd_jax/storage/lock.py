"""One run at a time in a workdir, with no lock that outlives its run."""

import errno
import fcntl
import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

_NAME = "run.lock"
RENEW_SECONDS = 10.0  # a lease that misses three renewals belongs to a dead run


@contextmanager
def locked(folder: Folder) -> Iterator[Callable[[], None]]:
    """Holds the workdir. Yields a check that raises if another run has since taken it over."""
    with ExitStack() as stack:
        # flock answers at once and ends with its process, but on GPFS or a mounted bucket it holds
        # only within one machine. The lease holds across them.
        if not folder.remote:
            folder.path.mkdir(parents=True, exist_ok=True)
            _flock(stack.enter_context((folder.path / _NAME).open("a")).fileno(), folder)
        yield stack.enter_context(_leased(folder))


def _flock(descriptor: int, folder: Folder) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # it has no locks
            raise


@contextmanager
def _leased(folder: Folder) -> Iterator[Callable[[], None]]:
    """A file that its holder keeps rewriting. It needs no lock, and no clock that hosts share."""
    if (lease := _read(folder)) and (folder.remote or not _has_died_here(lease)):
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
        folder.write(_lease_name(folder), json.dumps({"owner": owner, "renewed": time.time()}))

    def is_ours() -> bool:
        return owner in _read(folder)  # if it is gone, another run has come and gone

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
    # Of two runs that start together, the later writer goes on. The other stops here, or else at
    # its first renewal.
    time.sleep(RENEW_SECONDS / (10 if folder.remote else 200))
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
            folder.remove(_lease_name(folder))


def _lease_name(folder: Folder) -> str:
    """Rewriting the file of a flock would free it."""
    return _NAME if folder.remote else "run.lease"


def _has_died_here(lease: str) -> bool:
    """A killed run of this machine need not be waited for."""
    owner = re.search(rf'"{re.escape(socket.gethostname())}, process (\d+),', lease)
    try:
        os.kill(int(owner[1]) if owner else os.getpid(), 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def _read(folder: Folder) -> str:
    try:
        return folder.read(_lease_name(folder))
    except FileNotFoundError:
        return ""


def _in_use(folder: Folder) -> UserError:
    return UserError(f"{folder} is in use by another run. Stop that run, or use another --workdir.")
