"""Reads the cards through nvidia-smi from outside any share, and provides the lock for timed rows."""

import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import timing

QUERY_TIMEOUT = 20
POLLING_SECONDS = 0.1


class QueryError(Exception):
    """nvidia-smi failed, or did not answer in time."""


def query(field: str) -> list[int]:
    """Returns the value of a `--query-gpu` field for each card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=QUERY_TIMEOUT, check=False)
    except subprocess.TimeoutExpired as error:
        raise QueryError(f"nvidia-smi gave no answer in {QUERY_TIMEOUT} s") from error
    numbers = [int(word) for word in done.stdout.split() if word.isdecimal()]
    if done.returncode != 0 or not numbers:
        raise QueryError(f"nvidia-smi gave no {field}: {' '.join((done.stdout + done.stderr).split())}")
    return numbers


def free_mib() -> int:
    """Returns the free memory of the card that has the least."""
    return min(query("memory.free"))


def busy_percent(measure_from: float, stop_at: float) -> float:
    """Returns the mean utilisation between two instants.

    The machine is otherwise idle, so the busiest card is taken to be the one in use.
    """
    timing.sleep_until(measure_from)
    readings: list[int] = []
    while not readings or time.monotonic() < stop_at:
        reading = max(query("utilization.gpu"))
        # A slow nvidia-smi may have read the card after the work had stopped.
        if not readings or time.monotonic() < stop_at:
            readings.append(reading)
        time.sleep(POLLING_SECONDS)
    return statistics.fmean(readings)


class CardLock:
    """Lets any number of threads use the card together, or one thread use it alone.

    This is a readers-writer lock that prefers the shared holders.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._shared_holders = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._shared_holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._shared_holders -= 1
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._shared_holders == 0)
            yield
