"""Adapts CuPy to the suite. `worker.py` says what each function must do."""

from collections.abc import Callable

import cupy

MIN_REPORTED_FRACTION = 1.0


def result() -> bytes:
    inputs = (cupy.arange(256 * 256) * 7 % 5 - 2).reshape(256, 256).astype(cupy.float32)
    return bytes((cupy.maximum(inputs @ inputs, 0) + inputs).astype(cupy.int32).tobytes())


def card_bytes() -> int:
    return int(cupy.cuda.Device().mem_info[1])


def allocate(size: int) -> cupy.ndarray:
    return cupy.empty(size, cupy.uint8)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


def trainer(width: int = 4096) -> Callable[[], object]:
    batch = cupy.sin(cupy.arange(width * width, dtype=cupy.float32)).reshape(width, width) / width
    weights = cupy.zeros_like(batch)

    def step() -> float:
        errors = batch @ weights - batch
        weights[...] -= 1e-3 * (batch.T @ errors)
        return float(cupy.square(errors).mean())

    return step
