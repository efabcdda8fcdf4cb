"""Handling of SIGTERM from a scheduler, a container or ``kill``."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exit with status 143, so that loggers close. A launcher's own handler is left alone."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit(signal_number: int, frame: object) -> None:
    # The signal often comes twice, once for the process and once for its group.
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(128 + signal_number)
