"""Asking a tool, within a time limit. This is no security sandbox.

It runs in a process of its own, because nothing can stop a thread that is computing 9**9**9, and
such a thread stops all the others.
"""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import IO, Any, Literal, NamedTuple

import psutil

from course_lib.errors import InputError
from course_lib.processes import descendants, kill_all

STARTING_SECONDS = 120  # for the tool's imports, which are no call's time
_START = (
    "import pickle, sys; sys.path[:] = pickle.loads(bytes.fromhex(sys.argv.pop()));"
    "from course_lib.models.tool.worker import serve; serve()"
)
IN_A_FILE = 'Put it in a file, and give the tool as "FILE.py:FUNCTION".'


class Answer(NamedTuple):
    """`text` is the reply, which is None if the tool was not called; or else what went wrong."""

    outcome: Literal["reply", "raised", "timed_out"]
    text: str | None


class ToolProcess:
    """`source` is "FILE.py:FUNCTION" or a pickled function. An ended process is started again."""

    def __init__(self, source: str | bytes, seconds: float) -> None:
        self._source, self.seconds = source, seconds
        self._start()

    def ask(
        self, texts: tuple[Any, str], columns: Mapping[str, Any], seed: int, longest: int
    ) -> Answer:
        """A reply is cut to `longest` characters."""
        if self._process.poll() is not None:
            self.close()
            self._start()
        # Pickled twice, so that a question that cannot be read leaves the next one whole.
        return self._exchange(pickle.dumps((seed, longest, texts, columns)), self.seconds)

    def close(self) -> None:
        self._end()

    def _start(self) -> None:
        folders = pickle.dumps(list(dict.fromkeys(sys.path))).hex()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A group of its own, which Ctrl-C does not reach, so that the step can finish.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._end = weakref.finalize(self, _kill, process)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # Windows cannot wait on a pipe with a time limit.
        threading.Thread(target=_read, args=(process.stdout, self._lines), daemon=True).start()
        outcome, why = self._exchange((self._source, self.seconds), STARTING_SECONDS)
        if outcome != "reply":
            self.close()
            advice = "" if isinstance(self._source, str) else f" {IN_A_FILE}"
            raise InputError(f"The tool could not be loaded in its own process: it {why}.{advice}")

    def _exchange(self, message: object, seconds: float) -> Answer:
        assert self._process.stdin is not None
        try:
            with contextlib.suppress(OSError):  # it has ended, as the next line will say
                self._process.stdin.write(pickle.dumps(message))
                self._process.stdin.flush()
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            self.close()
            return Answer("timed_out", f"gave no answer in {seconds:g} s")
        except BaseException:  # its late answer would be taken for the next question's
            self.close()
            raise
        if not line.endswith(b"\n"):
            self.close()
            return Answer("raised", "ended its own process")
        outcome, text = json.loads(line)
        return Answer(outcome, text if outcome == "reply" else f"raised {text}")


def _read(pipe: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With any programs that the tool has started."""
    if process.returncode is None:  # once it has been waited for, its id may be another's
        if sys.platform == "win32":
            with contextlib.suppress(psutil.Error):
                kill_all(descendants(psutil.Process(process.pid)))
        else:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()
