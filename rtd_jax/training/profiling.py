"""Capturing a window of steps for the JAX profiler."""

import logging
from typing import Any

import jax

from rtd_jax.config.settings import ProfileConfig
from rtd_jax.storage.folder import Folder
from rtd_jax.training.hosts import is_primary

log = logging.getLogger(__name__)


class ProfileWindow:
    def __init__(self, config: ProfileConfig, folder: Folder) -> None:
        self.config, self.folder = config, folder
        self._open = False

    def turns_at(self, step: int) -> bool:
        """Whether the window opens or closes before this step."""
        start = self.config.start_step
        return start is not None and step in (start, start + self.config.steps)

    def reach(self, step: int, state: Any) -> None:
        """Call this before each step is dispatched."""
        if not self.turns_at(step) or not is_primary():
            return
        jax.block_until_ready(state)
        if step == self.config.start_step:
            jax.profiler.start_trace(self.folder.path)
            self._open = True
        else:
            self.close()

    def close(self) -> None:
        if self._open:
            self._open = False
            jax.profiler.stop_trace()
            self.folder.push_all()
            log.info(f"The profile is in {self.folder}. Open it with XProf or Perfetto.")
