#!/usr/bin/env python3
"""Runs each installed framework with and without aliquot, on a real card. See docs/check.md."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frameworks import cards, rows
from frameworks.rows import Group, Row
from frameworks.worker_pool import CAP_MIB, WorkerPool
from harness import command
from harness.workers import WorkerError

# One group's workers hold at most this much. JAX's hold the most, because each takes most of its share.
GROUP_MIB = 8192
# This much is kept free, so that a refused allocation can only be due to the memory cap.
SPARE_MIB = CAP_MIB + 1024

# Each framework has a file `uses_NAME.py`, and needs the modules that are listed here.
FRAMEWORKS = {
    "torch": ["torch"],
    "jax": ["jax"],
    "cupy": ["cupy"],
    "triton": ["triton", "torch"],
    "driver": ["cuda.bindings"],
}


class Suite:
    """Runs groups of rows on threads, and prints each verdict as soon as it is known."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.card_lock = cards.CardLock()
        self.verdicts: list[str] = []
        self.is_stopped = False

    def run(self, groups: list[Group], at_once: int) -> None:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            ThreadPoolExecutor(at_once) as threads,
        ):
            pools = [
                WorkerPool(group.framework, group.variables, self.options.aliquot, Path(scratch))
                for group in groups
            ]
            try:
                list(threads.map(self.run_group, groups, pools))
            finally:
                self.is_stopped = True
                for pool in pools:
                    pool.stop()

    def run_group(self, group: Group, pool: WorkerPool) -> None:
        """Runs a group's ordinary rows beside other groups, and then its timed rows alone."""
        with self.card_lock.shared():
            self.run_rows(group, group.rows, pool, self.options.timeout)
            if not group.timed:
                self.close(group, pool)
                return
            # Warm up while the card is still shared. If that fails, the timed row will fail too and say why.
            pool.deadline = time.monotonic() + self.options.timeout
            try:
                pool.call_each(rows.TRAINERS, "warm_up")
            except WorkerError:
                pool.reset()
        with self.card_lock.exclusive():
            self.run_rows(group, group.timed, pool, self.options.timeout + 2 * self.options.seconds)
            self.close(group, pool)

    def run_rows(
        self, group: Group, rows_by_name: Mapping[str, Row], pool: WorkerPool, timeout: float
    ) -> None:
        for name, row in rows_by_name.items():
            pool.deadline = time.monotonic() + timeout
            try:
                self.report(group, name, *row(pool))
            except (WorkerError, cards.QueryError) as error:
                pool.reset()
                self.report(group, name, "FAIL", str(error))

    def close(self, group: Group, pool: WorkerPool) -> None:
        """Ends a group's workers, and adds a failed row for each that does not exit cleanly."""
        for fault in pool.close():
            self.report(group, "exit", "FAIL", fault)

    def report(self, group: Group, name: str, verdict: str, measured: str) -> None:
        if not self.is_stopped:
            # The newline is part of the same write, because other threads print too.
            print(f"{verdict:<8} {f'{group.framework}: {name}':<48} {measured}\n", end="", flush=True)
            self.verdicts.append(verdict)


def main() -> int:
    parser = command.new_parser(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS), help="try only these frameworks")
    add("--seconds", type=command.positive, default=5, help="how long each training run is measured")
    add("--tolerance", type=command.positive, default=5, help="allowed error of a share, in points")
    add("--timeout", type=command.positive, default=110, metavar="SECONDS", help="how long a row may take")
    options = parser.parse_args()
    command.refuse_to_run_in_a_share(parser)
    if shutil.which("nvidia-smi") is None:
        parser.error("nvidia-smi is not on PATH; the suite needs an NVIDIA card and its driver")
    try:
        groups_that_fit = (cards.free_mib() - SPARE_MIB) // GROUP_MIB
    except cards.QueryError as error:
        parser.error(str(error))
    if groups_that_fit < 1:
        parser.error(
            f"a card has less than {SPARE_MIB + GROUP_MIB} MiB free, so a refusal might prove nothing"
        )

    groups: list[Group] = []
    for framework in dict.fromkeys(options.only):
        if all(map(command.is_installed, FRAMEWORKS[framework])):
            groups += rows.groups(framework, options.seconds, options.tolerance)
        else:
            print(f"skipped  {framework}: needs {' and '.join(FRAMEWORKS[framework])}", flush=True)
    if not groups:
        print("No framework is installed, so nothing was checked.")
        return 1
    command.exit_cleanly_on_signals()
    suite = Suite(options)
    suite.run(groups, at_once=min(groups_that_fit, len(os.sched_getaffinity(0))))
    return 1 if "FAIL" in suite.verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
