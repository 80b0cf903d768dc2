"""Settings of the whole process, which the program may make and the library may not."""

import ctypes
import gc
import io
import logging
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from rtd_jax.storage.folder import cache_dir, is_remote

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def set_up(workdir: str | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a narrow locale
        sys.stdout.reconfigure(errors="backslashreplace")
    # A failed save or request has one message of ours. These would add tracebacks to it.
    for library in ("absl", "asyncio", "gcsfs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_from_a_failed_save
    os.environ["MPLBACKEND"] = "agg"  # a notebook names its own, which we may not have
    gc.set_threshold(200_000)  # tracing makes millions of objects; collecting was half its time
    # JAX reads this when it is imported, and a second start then loads the compiled step.
    if place := _compiled_programs(workdir):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", place)


def _compiled_programs(workdir: str | None) -> str | None:
    """Only a cluster's first host writes them, so they must lie where all can read.

    The workdir is such a place, and it outlives a preempted machine.
    """
    if not os.environ.get("RTD_COORDINATOR"):
        return str(cache_dir() / "compiled")
    if workdir and (workdir.startswith("gs://") or not is_remote(workdir)):
        return f"{os.path.expanduser(workdir).rstrip('/')}/compiled"  # noqa: PTH111
    return None


def _unless_from_a_failed_save(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


@contextmanager
def tidying_at_sigterm() -> Iterator[None]:
    """By default the signal ends Python at once, and scratch files stay where they are."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@cache
def keep_step_memory() -> None:
    """Makes a CPU reuse a step's scratch memory. Call it before JAX starts its devices.

    By default glibc returns that memory after each step, and faulting it in again takes about a
    seventh of the next one. Only the main thread's heap can keep blocks that large, so steps are
    run there. What the compiler has freed is returned, or it would add to the step's memory.
    """
    import jax

    if platform.libc_ver()[0] == "glibc" and not os.environ.get("RTD_COORDINATOR"):
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

        def trim_after_compiling(event: str, duration_secs: float, **_: str | int) -> None:
            if event.endswith("backend_compile_duration"):
                libc.malloc_trim(0)

        jax.monitoring.register_event_duration_secs_listener(trim_after_compiling)
