"""Behaviour that needs a subprocess: signals, pipes, terminals and the logs of C libraries."""

import os
import pty
import resource
import shlex
import signal
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from clips import decode_video_frames, make_clip


@pytest.fixture
def running_process(detect_command, clip):
    """A long-running process that has printed its first result."""
    command_line = [*detect_command, *[clip] * 2000, "--blur", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts background jobs, such as pytest, with Ctrl-C ignored.
    restored_signals = (signal.SIGINT, signal.SIGHUP)
    with subprocess.Popen(
        command_line,
        preexec_fn=lambda: [
            signal.signal(signal_number, signal.SIG_DFL) for signal_number in restored_signals
        ],
        **pipes,
    ) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def test_closed_pipe_exits_silently(running_process):
    running_process.stdout.close()
    assert running_process.wait(60) == -signal.SIGPIPE
    assert running_process.stderr.read() == b""
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_exits_silently_without_temporary_files(running_process, signal_number):
    running_process.send_signal(signal_number)
    assert running_process.communicate(timeout=60)[1] == b""
    assert running_process.returncode == -signal_number
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_weakref_callback_is_not_lost(signal_number):
    script = f"""
import signal, time, weakref
from haarcli.cli.process import handle_termination_signals
signal.signal(signal.SIGINT, signal.default_int_handler)
with handle_termination_signals():
    weakref.finalize(set(), signal.raise_signal, {signal_number:d})
    for _ in range(500):
        time.sleep(0.01)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (process.returncode, process.stderr) == (-signal_number, b"")


@pytest.mark.parametrize("arguments", ["detect blank.png", "info", "--help"])
def test_full_stdout_reports_one_error_line(detect_command, arguments):
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(
            [*detect_command[:3], *arguments.split()], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert process.returncode == 1
    assert process.stderr == "Error: cannot write the results: No space left on device\n"


def test_decoder_logs_are_suppressed(detect_command, detect):
    detect("photo.jpg")  # fills the code cache, since compilation is logged
    Path("truncated.png").write_bytes(Path("blank.png").read_bytes()[:-20])
    Path("patched.jpg").write_bytes(Path("photo.jpg").read_bytes()[:9000] + b"\xff\xd9")
    process = subprocess.run(
        [*detect_command, "truncated.png", "patched.jpg", "photo.jpg"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout.count("\n")) == (1, 1)
    assert process.stderr.splitlines() == [
        "Error: truncated.png: is a truncated or damaged PNG image",
        "Error: patched.jpg: is a truncated or damaged JPEG image",
    ]


def test_redirected_stdin_is_not_overwritten(detect_command, demo_path):
    with open("photo.jpg") as image_file:
        process = subprocess.run(
            [*detect_command, "-", "--blur", "photo.jpg"], stdin=image_file, capture_output=True
        )
    assert process.returncode == 1
    assert Path("photo.jpg").read_bytes() == demo_path.read_bytes()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.webm", "a.gif"])
def test_full_disk_leaves_no_video(detect_command, clip, name):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    command_line = [*detect_command, clip, "--draw", f"out/{name}"]
    process = subprocess.run(command_line, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"Error: out/{name}: " in process.stderr
    assert os.listdir("out") == []


@pytest.mark.parametrize("redirection", ["<&-", ">&-"])
def test_closed_standard_stream_reports_error(detect_command, redirection):
    process = subprocess.run(
        f"{shlex.join(detect_command)} - {redirection}", shell=True, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr[:6], process.stderr.count("\n")) == (1, "Error:", 1)


def test_terminal_shows_progress_bar(detect_command, clip):
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    environment = os.environ | {"TQDM_MININTERVAL": "0"}
    process = subprocess.run(
        [*detect_command, clip, "blank.png"], stdout=subprocess.PIPE, stderr=slave_fd, env=environment
    )
    os.close(slave_fd)
    terminal_output = b""
    with open(master_fd, "rb", buffering=0) as reader, suppress(OSError):
        while chunk := reader.read(4096):
            terminal_output += chunk
    assert b"9/9" in terminal_output
    assert process.stdout.count(b"\n") == 9


@pytest.mark.parametrize(("name", "expected_files"), [("a.ts", ["out.mp4"]), ("a.mp4", [])])
def test_interrupted_pipe_commits_only_live_recording(detect_command, frames, name, expected_files):
    """An MP4 declares its frame count, so it is not a live stream and its partial output is discarded."""
    data = Path(make_clip(name, frames * 30)).read_bytes()
    os.mkdir("out")
    command_line = [*detect_command, "-", "--blur", "out/out.mp4"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        command_line, env=os.environ | {"TMPDIR": os.path.abspath("out")}, **pipes
    ) as process:

        def write_stdin():
            with suppress(OSError), process.stdin:
                process.stdin.write(data)

        threading.Thread(target=write_stdin, daemon=True).start()
        assert process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert os.listdir("out") == expected_files
    assert all(0 < len(decode_video_frames(f"out/{file}")) < 240 for file in expected_files)
