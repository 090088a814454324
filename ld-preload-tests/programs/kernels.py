"""Launches a kernel through Numba or PyCUDA, and prints what it finds as JSON.

The tests in `tests/shim/nvidia_clients.rs` run it under a share, as `kernels.py numba` or as `kernels.py
pycuda LIBRARY`, where LIBRARY is loaded before PyCUDA.
"""

import ctypes
import json
import sys
from collections.abc import Callable

import numpy

MIB = 1 << 20

Findings = tuple[str, list[int], int]
"""Holds what became of a large allocation, an array that was copied back, and the card's size in bytes."""


def try_large_allocation(allocate: Callable[[int], object]) -> str:
    """Tries to allocate 3 GiB, which is more than the test's share, and describes the outcome."""
    try:
        allocate(3072 * MIB)
    except Exception as error:  # noqa: BLE001 - Each package raises its own type of error.
        return "out of memory" if "out of memory" in str(error).lower().replace("_", " ") else repr(error)
    return "granted"


def with_numba() -> Findings:
    from numba import cuda

    @cuda.jit  # type: ignore[untyped-decorator]
    def nothing(values: object) -> None:
        pass

    values = cuda.to_device(numpy.arange(4))
    nothing[1, 32](values)
    too_much = try_large_allocation(lambda size: cuda.device_array(size, numpy.uint8))
    return too_much, values.copy_to_host().tolist(), cuda.current_context().get_memory_info().total


def with_pycuda() -> Findings:
    ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    from pycuda import autoinit, driver  # noqa: F401 - Importing autoinit creates the context.

    values = driver.to_device(numpy.arange(4))
    module = driver.module_from_buffer(b".version 6.0\n.visible .entry nothing(.param .u64 values) {}\n")
    module.get_function("nothing")(values, block=(32, 1, 1))
    copy = driver.from_device(values, 4, numpy.int64).tolist()
    return try_large_allocation(driver.mem_alloc), copy, driver.mem_get_info()[1]


too_much, copy, total = {"numba": with_numba, "pycuda": with_pycuda}[sys.argv[1]]()
print(json.dumps([too_much, copy, total // MIB]))
