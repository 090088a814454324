"""Measures how much time a limiter adds to a step.

The workers run short batches of steps one after another, in a shuffled order. A change in the host's speed
therefore affects all of them alike.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

GOAL_PERCENT = 0.5
# In each round, each worker takes steps for about this long.
BATCH_SECONDS = 0.03
# A 95% confidence interval needs at least this many rounds.
MIN_ROUNDS = 6

StepTimer = Callable[[int], float]
"""Makes one worker take the given number of steps, and returns the mean seconds for a step."""


@dataclass(frozen=True)
class Overhead:
    """Holds the added time as a percentage of the reference's step.

    `median` is taken over the rounds, and `low` and `high` bound its 95% confidence interval.
    """

    median: float
    low: float
    high: float
    rounds: int
    reference_ms: float


def compare(reference: StepTimer, others: Sequence[StepTimer], seconds: float) -> list[Overhead]:
    """Runs rounds for about `seconds`, and returns the overhead of each of `others` over `reference`."""
    timers = [reference, *others]
    deadline = time.monotonic() + seconds
    # This first round only sizes the batches. It is not counted, because an idle worker must allocate again.
    fastest = min(timer(1) for timer in timers)
    count = math.ceil(BATCH_SECONDS / fastest)
    times: list[list[float]] = [[] for _ in timers]
    shuffler = random.Random(0)
    while len(times[0]) < MIN_ROUNDS or time.monotonic() < deadline:
        for index in shuffler.sample(range(len(timers)), len(timers)):
            times[index].append(timers[index](count))
    return [summarise(times[0], own) for own in times[1:]]


def summarise(reference: list[float], own: list[float]) -> Overhead:
    """Computes the overhead from two workers' step times, which are paired by round."""
    percents = sorted(100 * (limited / bare - 1) for limited, bare in zip(own, reference, strict=True))
    # The interval is the sign test's, which assumes nothing about the noise. On a busy host the noise has a
    # long tail. The loop trims values from each end while the binomial tail stays within 2.5%, or 1 in 40.
    rounds, trimmed, tail = len(percents), 0, 1
    while 40 * (tail := tail + math.comb(rounds, trimmed + 1)) <= 2**rounds:
        trimmed += 1
    low, high = percents[trimmed], percents[-1 - trimmed]
    return Overhead(statistics.median(percents), low, high, rounds, 1000 * statistics.median(reference))
