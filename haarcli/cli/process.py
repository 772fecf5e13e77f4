"""Process-wide state of a command: garbage collection, library settings, error translation and signals."""

import _thread
import errno
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from haarcli.errors import HaarError
from haarcli.formatting import escape_control_characters
from haarcli.signals import TERMINATION_SIGNALS

SIGNAL_RETRY_DELAY = 0.01  # seconds; long enough for a finalizer to return, too short to notice


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Suspend garbage collection while lazy imports resolve: it takes longer than one image's detection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_image_libraries() -> None:
    """Silence the codecs' logs, whose failures become `HaarError`s, and disable OpenCV's thread pool."""
    # Commands schedule their own threads. OpenCV reads the variables if it is imported later.
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(1)
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    else:
        os.environ.update(OPENCV_FOR_THREADS_NUM="1", OPENCV_LOG_LEVEL="SILENT")
    warnings.filterwarnings("ignore", module="PIL")
    for name in ("PIL", "tifffile"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def translate_usage_errors() -> Iterator[None]:
    """Report a `HaarError` as a usage error, whose exit status is 2."""
    try:
        yield
    except HaarError as error:
        raise click.UsageError(escape_control_characters(str(error))) from error


class TerminationSignal(KeyboardInterrupt):
    """SIGTERM or SIGHUP. As a `KeyboardInterrupt`, it triggers the same cleanup as Ctrl-C."""


def _raise_termination(signal_number: int, frame: object) -> None:
    raise TerminationSignal(signal_number)


def _get_signal_number(error: BaseException | None) -> int:
    return error.args[0] if isinstance(error, TerminationSignal) else signal.SIGINT


def _is_closed_pipe(error: OSError) -> bool:
    on_windows = os.name == "nt" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """After a signal or a closed pipe, clean up and exit by that signal, without joining the workers."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    # An inherited disposition stays: nohup ignores SIGHUP.
    handled_signals = [
        signal_number
        for signal_number in TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    previous_hook = sys.unraisablehook

    def retry_signal(unraisable: sys.UnraisableHookArgs) -> None:
        """Python discards an exception raised in a finalizer or weakref callback, which every import runs."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            signal_number = _get_signal_number(unraisable.exc_value)
            threading.Timer(SIGNAL_RETRY_DELAY, _thread.interrupt_main, [signal_number]).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = retry_signal
    for signal_number in handled_signals:
        signal.signal(signal_number, _raise_termination)
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        signal_number = _get_signal_number(error)
        if isinstance(error, OSError):
            if not _is_closed_pipe(error):
                raise
            signal_number = getattr(signal, "SIGPIPE", signal.SIGTERM)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        raise
    finally:
        sys.unraisablehook = previous_hook
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
