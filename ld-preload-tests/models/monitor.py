"""Reads the card through NVML, outside any share.

It runs as a worker, so that the benchmark can go on if NVML hangs.
"""

import statistics
import time
from typing import Any

import pynvml

from harness import serving, timing

POLLING_SECONDS = 0.05


def find(card: str) -> Any:
    """Returns NVML's handle for a card, given its index or UUID."""
    if card.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(card))
    return pynvml.nvmlDeviceGetHandleByUUID(card)


def identify(card: str) -> dict[str, object]:
    """Initialises NVML, and returns the fields of `bench.Card`."""
    pynvml.nvmlInit()
    count = pynvml.nvmlDeviceGetCount()
    try:
        handle = find(card)
    except pynvml.NVMLError as error:
        raise LookupError(f"there is no card {card} among the {count} of `nvidia-smi -L`") from error
    return {
        "name": pynvml.nvmlDeviceGetName(handle),
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "is_only_card": count == 1,
    }


def busy_percent(card: str, measure_from: float, stop_at: float) -> float:
    """Returns the card's mean utilisation between two instants."""
    handle = find(card)
    timing.sleep_until(measure_from)
    readings: list[float] = []
    while not readings or time.monotonic() < stop_at:
        readings.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        time.sleep(POLLING_SECONDS)
    return statistics.fmean(readings)


if __name__ == "__main__":
    serving.serve(identify, busy_percent)
