"""Deferring signal handlers, whose exceptions could otherwise leave a tracker or a writer half updated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run the Python handler of the first SIGINT, SIGTERM or SIGHUP only when the block ends.

    A signal mask would not suffice: another thread then receives the signal, and the handler still runs.
    """
    received: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
                for signal_number in (signal.SIGINT, *TERMINATION_SIGNALS):
                    if callable(handler := signal.getsignal(signal_number)):
                        stack.callback(signal.signal, signal_number, handler)
                        signal.signal(signal_number, lambda number, _: received.append(number))
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
