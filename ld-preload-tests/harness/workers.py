"""Starts long-lived Python processes, and calls functions in them. `serving.py` is the other side.

Workers are reused, because importing a framework can take longer than measuring it. Every deadline is a
reading of `time.monotonic`.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.serving import MARK

PACKAGE_ROOT = Path(__file__).resolve().parents[1]


class WorkerError(Exception):
    """A call in a worker raised an error, or the worker crashed or did not answer in time."""


class Worker:
    """Runs a script that calls `serving.serve`.

    `prefix` goes before the command, and is typically `aliquot run ... --`. `folder` gets the worker's log.
    """

    def __init__(
        self, name: str, prefix: Sequence[str], script: Path, variables: Mapping[str, str], folder: Path
    ) -> None:
        self.name = name
        # Once the worker has crashed or stopped answering, this says which.
        self.failure: str | None = None
        self._log = folder / "stderr"
        self._answers: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._asked_at = time.monotonic()
        path = os.pathsep.join(filter(None, [str(PACKAGE_ROOT), os.environ.get("PYTHONPATH")]))
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, str(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env={**os.environ, "PYTHONPATH": path, **variables},
                # With its own process group, one signal kills the worker together with its children.
                start_new_session=True,
            )
        threading.Thread(target=self._read_answers, daemon=True).start()

    def _read_answers(self) -> None:
        """Queues each answer as it arrives, and then `None` when the worker has exited."""
        assert self._process.stdout
        with open(self._process.stdout.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                if MARK in line:
                    self._answers.put(json.loads(line.partition(MARK)[2]))
        self._process.wait()
        self._answers.put(None)

    def send(self, function: str, /, **arguments: object) -> None:
        """Starts a call, without waiting for its answer."""
        assert self._process.stdin
        self._asked_at = time.monotonic()
        # If the worker has exited, the next `receive` reports that.
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(f"{json.dumps([function, arguments])}\n".encode())

    def receive(self, deadline: float) -> Any:
        """Returns the answer to the oldest call. A worker that misses the deadline is killed."""
        if self.failure is None:
            try:
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                self.failure = f"gave no answer in {time.monotonic() - self._asked_at:.0f} s"
            else:
                if answer is None:
                    self.failure = self._exit_description()
                elif "error" in answer:
                    raise WorkerError(f"{self.name}: {answer['error']}")
                else:
                    return answer["value"]
            self.kill()
        raise WorkerError(f"{self.name}: {self.failure}")

    def call(self, deadline: float, function: str, /, **arguments: object) -> Any:
        self.send(function, **arguments)
        return self.receive(deadline)

    def stderr(self) -> str:
        return self._log.read_text(errors="replace")

    def _exit_description(self) -> str:
        last_lines = self.stderr().strip().splitlines()[-1:]
        return ": ".join([f"ended with status {self._process.returncode}", *last_lines])[:300]

    def close_input(self) -> None:
        """Tells the worker to exit."""
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self, deadline: float) -> str | None:
        """Waits for the exit, and returns what was wrong with it, unless `receive` has reported a failure."""
        try:
            fault = (
                self._exit_description() if self._process.wait(max(0, deadline - time.monotonic())) else None
            )
        except subprocess.TimeoutExpired:
            fault = "did not exit"
        self.kill()
        return f"{self.name}: {fault}" if fault and self.failure is None else None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def receive_all(workers: Iterable[Worker], deadline: float) -> list[Any]:
    """Returns one answer from each worker.

    It reads all the answers before it raises an error, so that none is mistaken for a later call's.
    """
    answers, errors = [], []
    for worker in workers:
        try:
            answers.append(worker.receive(deadline))
        except WorkerError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return answers


def close_all(workers: Sequence[Worker], deadline: float) -> list[str]:
    """Lets the workers exit in parallel, kills those that miss the deadline, and returns what went wrong."""
    for worker in workers:
        worker.close_input()
    return [fault for worker in workers if (fault := worker.wait(deadline))]
