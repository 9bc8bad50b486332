"""Grading a submission in a process of its own, within limits. This is no security sandbox.

The worker announces each step (a cell, or a check) before it takes it. If a step breaks a limit or
ends the process, a new worker goes on without that step, so it costs only the answers that need it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from course_lib.errors import InputError
from course_lib.grading.exercise import Result, Status
from course_lib.grading.exercises import BY_NOTEBOOK
from course_lib.grading.notebook_file import read_notebook
from course_lib.grading.submission import Submission
from course_lib.processes import descendants, kill_all

STEPS_PER_SUBMISSION = 10  # its whole time is this many times the limit on one step
STARTING_SECONDS = 120  # for the worker's own imports, which are not the learner's time


@dataclass(frozen=True)
class Limits:
    """`seconds` is for one cell or one check. Setting `stop` ends every worker."""

    seconds: float
    gib: float
    stop: threading.Event = field(default_factory=threading.Event)


def grade_submission(submission: Submission, limits: Limits) -> dict[str, list[Result]]:
    grading = _Grading(submission, limits)
    while grading.pending() and not limits.stop.is_set():
        grading.run_worker()
    return {
        name: [grading.results[e.name] for e in BY_NOTEBOOK[name] if e.name in grading.results]
        for name in submission.notebooks
    }


class _Grading:
    def __init__(self, submission: Submission, limits: Limits) -> None:
        self.results: dict[str, Result] = {}
        self._limits, self._seconds_left = limits, STEPS_PER_SUBMISSION * limits.seconds
        self._notebooks: list[dict[str, Any]] = []
        self._lost: dict[str, str] = {}
        self._step = ""
        for name, path in submission.notebooks.items():
            if submission.problem:
                self._settle(name, "error", submission.problem)
            elif path is None:
                self._settle(name, "todo", f"There is no {name}.ipynb in this submission.")
            else:
                self._read(name, path)

    def _read(self, name: str, path: Path) -> None:
        try:
            cells = read_notebook(path)["code"]
        except InputError as error:
            return self._settle(name, "error", str(error))
        self._notebooks.append({"name": name, "cells": cells, "folder": str(path.parent.resolve())})

    def _settle(self, name: str, status: Status, message: str) -> None:
        for exercise in BY_NOTEBOOK[name]:
            self.results.setdefault(exercise.name, Result(exercise.name, status, message))

    def pending(self) -> list[dict[str, Any]]:
        return [
            notebook
            for notebook in self._notebooks
            if any(exercise.name not in self.results for exercise in BY_NOTEBOOK[notebook["name"]])
        ]

    def run_worker(self) -> None:
        job = {"notebooks": self.pending(), "lost": self._lost, "done": list(self.results)}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            job_file, log_file = Path(scratch, "job.json"), Path(scratch, "log.jsonl")
            job_file.write_text(json.dumps(job), encoding="utf-8")
            with log_file.open("w+b") as log:
                why = self._supervise(_start_worker(job_file, log_file), log)
        if self._seconds_left <= 0:
            total = STEPS_PER_SUBMISSION * self._limits.seconds
            self._give_up(f"The submission had used its {total:g} s before this was graded.")
        elif not self._step or self._step in self._lost:
            self._give_up(f"The grader's process could not get this far: {why}")
        else:
            self._lost[self._step] = why

    def _give_up(self, message: str) -> None:
        for notebook in self.pending():
            self._settle(notebook["name"], "error", message)

    def _supervise(self, worker: psutil.Popen, log: BinaryIO) -> str:
        """Runs one worker, and returns why it ended, for the case that it ended too early."""
        limits, family = self._limits, {worker}
        self._step, since, last = "", time.monotonic(), time.monotonic()
        try:
            while not limits.stop.wait(0.05):
                has_ended, now = worker.poll() is not None, time.monotonic()
                self._seconds_left -= now - last if self._step else 0
                since, last = now if self._follow(log) else since, now
                if has_ended or not self.pending() or self._seconds_left <= 0:
                    break
                if not self._step and now - since > STARTING_SECONDS:
                    return f"Python took over {STARTING_SECONDS:g} s to start. Is the machine busy?"
                if self._step and now - since > limits.seconds:
                    return f"it ran for over {limits.seconds:g} s. Is there an endless loop?"
                family.update(descendants(worker))
                if _memory(family) > limits.gib * 2**30:
                    return f"it needed more than {limits.gib:g} GiB of memory."
            return "it ended its own process."
        finally:
            kill_all(family.union(descendants(worker)))
            worker.wait()

    def _follow(self, log: BinaryIO) -> bool:
        """Take in the worker's new lines, and say if there were any."""
        start = log.tell()
        lines = log.read().split(b"\n")
        log.seek(-len(lines.pop()), os.SEEK_CUR)  # a line still being written
        for event in map(json.loads, lines):
            if "step" in event:
                self._step = event["step"]
            else:
                self.results[event["function"]] = Result(**event)
        return log.tell() > start


def _start_worker(job: Path, log: Path) -> psutil.Popen:
    return psutil.Popen(
        # -P: a file in the current folder must not stand in for the grader.
        [sys.executable, "-P", "-m", "course_lib.grading.worker", str(job), str(log)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )


def _memory(family: set[psutil.Process]) -> int:
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
