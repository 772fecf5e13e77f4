"""A child process that runs calls one at a time. It exits with its parent, even if that is killed."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from haarcli.errors import HaarError
from haarcli.parallel import get_child_command, write_child_call


class CallCancelledError(Exception):
    """`cancel_call` or `close` ended the call."""


class WorkerProcess:
    """The process starts at the first call, and again after it has ended. One thread makes the calls."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def call_function[Result](
        self, function: Callable[..., Result], *arguments: Any, is_obsolete: Callable[[], bool] = bool
    ) -> Result:
        """Raise `HaarError` for any failure of the call or of the process.

        `is_obsolete` is checked once `cancel_call` can take effect, so that no cancellation is missed.
        """
        process = self._start_process()
        assert process.stdin and process.stdout
        if is_obsolete():
            raise CallCancelledError
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            is_cancelled = self._process is not process
            self.cancel_call()
            with suppress(OSError), process:  # closes the pipes
                pass
            if is_cancelled:
                raise CallCancelledError from None
            raise HaarError(f"a worker process ended with status {process.wait()}") from None
        if error is not None:
            raise HaarError(error)
        return result

    def cancel_call(self) -> None:
        """Kill the process. Any thread may call this."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()

    def close(self) -> None:
        self._is_closed = True
        self.cancel_call()

    def _start_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise CallCancelledError
            if self._process is None or self._process.poll() is not None:
                try:
                    self._process = subprocess.Popen(
                        get_child_command(),
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                    )
                    assert self._process.stdin
                    write_child_call(self._process.stdin, _serve_calls, ())
                    self._process.stdin.flush()
                except OSError as error:
                    raise HaarError(f"cannot start Python: {error}") from error
            return self._process


def _serve_calls() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a library's output cannot corrupt a result
    calls: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = SimpleQueue()

    def read_calls() -> None:
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:  # the parent has exited
            os._exit(1)

    threading.Thread(target=read_calls, daemon=True).start()
    while True:
        function, arguments = calls.get()
        try:
            reply = pickle.dumps((function(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, str(error) if isinstance(error, HaarError) else repr(error)))
        results.write(reply)
        results.flush()
