"""The `rtd` program: it runs a command, and turns how that ended into a message and a status."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from rich.text import Text

from rtd_jax.cli import process
from rtd_jax.cli.arguments import parser
from rtd_jax.errors import Interrupted, Unreachable, UserError, may_pass
from rtd_jax.report.terminal import MessageHandler, messages, plain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    process.set_up(getattr(arguments, "workdir", None))
    logger, handler = logging.getLogger("rtd_jax"), MessageHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # libraries give the root logger a handler, which would repeat ours
    try:
        arguments.run(arguments)
    except Interrupted as stop:
        messages.print(str(stop))
        return 128 + stop.signal
    except KeyboardInterrupt:
        messages.print("Interrupted.")
        return _leave(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError, Unreachable) as error:
        text = plain(str(error)) + " Try the same command again." * may_pass(error)
        messages.print(Text.assemble(("Error: ", "bold red"), text), soft_wrap=True)
        return _leave(1 if may_pass(error) else 2)
    except Exception:
        traceback.print_exc()
        return _leave(1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
    return 0


def _leave(status: int) -> int:
    """One host of many must not exit in the usual way, which would wait for all the others."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)
    return status
