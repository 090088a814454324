"""Provides the loops in which a worker takes steps and times them.

Every instant is a reading of `time.monotonic`, which all processes of a host share.
"""

import math
import os
import random
import time
from collections.abc import Callable
from typing import TypedDict

Step = Callable[[], object]
"""Takes one step, and waits until the card has finished it."""

# The slowest rate is taken over intervals of about this length.
DIP_SECONDS = 0.25


class Progress(TypedDict):
    """Holds what one run measured. `p99_ms` is `None` if no step began during the measurement."""

    steps_per_second: float
    slowest_steps_per_second: float
    p99_ms: float | None


def sleep_until(instant: float) -> None:
    time.sleep(max(0, instant - time.monotonic()))


def run_steps(
    step: Step, start_at: float, measure_from: float, stop_at: float, requests_per_second: float | None = None
) -> Progress:
    """Takes steps from `start_at` to `stop_at`, and measures those after `measure_from`.

    With `requests_per_second`, each step waits for a request, and requests arrive at random at that rate.
    Otherwise the steps follow each other without a pause.
    """
    # The seed is fixed, so that the runs that are compared have the same arrivals.
    arrivals, due, spans = random.Random(0), start_at, []
    sleep_until(start_at)
    while time.monotonic() < stop_at:
        if requests_per_second:
            due += arrivals.expovariate(requests_per_second)
            sleep_until(min(due, stop_at))
        began = time.monotonic()
        step()
        spans.append((began, time.monotonic()))

    parts = max(1, round((stop_at - measure_from) / DIP_SECONDS))
    width = (stop_at - measure_from) / parts
    rates = [steps_within(spans, measure_from + part * width, width) / width for part in range(parts)]
    lengths = sorted(ended - began for began, ended in spans if measure_from <= began < stop_at)
    return {
        "steps_per_second": sum(rates) / parts,
        "slowest_steps_per_second": min(rates),
        "p99_ms": 1000 * lengths[math.ceil(0.99 * len(lengths)) - 1] if lengths else None,
    }


def steps_within(spans: list[tuple[float, float]], measure_from: float, width: float) -> float:
    """Counts the steps in an interval, given when each step began and ended.

    A step that crosses an edge counts in part, because a throttled model may take only a few steps in all.
    """
    stop_at = measure_from + width
    return sum(
        (min(ended, stop_at) - max(began, measure_from)) / (ended - began)
        for began, ended in spans
        if began < stop_at and ended > measure_from
    )


def time_steps(step: Step, count: int) -> float:
    """Takes `count` steps, and returns the mean seconds for a step."""
    # Every worker is timed on the same processor, because processors differ by more than a limiter adds.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        # The first step is not timed, because the caches still hold another worker's data.
        step()
        began = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - began) / count
    finally:
        os.sched_setaffinity(0, allowed)
