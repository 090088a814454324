"""Uses a card through NVIDIA's own Python packages, and prints what it finds as JSON.

The tests in `tests/shim/nvidia_clients.rs` run it under a share.
"""

import ctypes
import json
import os
from typing import Any

import pynvml
from cuda.bindings import driver

MIB = 1 << 20
PTX = b".version 6.0\n.visible .entry spin(.param .u64 ns) {}\n"


def checked(answer: tuple[Any, ...]) -> Any:
    """Checks that a driver call succeeded, and returns the value or values that follow its status."""
    status, *values = answer
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if len(values) == 1 else values


checked(driver.cuInit(0))
device = checked(driver.cuDeviceGet(0))
checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
kernel = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(PTX)), b"spin"))

# The test gives this program a share of less than 3 GiB.
too_much, _ = driver.cuMemAlloc(3072 * MIB)
address = checked(driver.cuMemAlloc(512 * MIB))
copy = bytearray(5)
checked(driver.cuMemcpyHtoD(address, b"hello", 5))
checked(driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, 0, ((1000,), (ctypes.c_ulonglong,)), 0))
checked(driver.cuCtxSynchronize())
checked(driver.cuMemcpyDtoH(copy, address, 5))
_, total = checked(driver.cuMemGetInfo())

pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
found = {
    "3 GiB": too_much.name,
    "copy": copy.decode(),
    "cuda total": total // MIB,
    "nvml total": memory.total // MIB,
    "nvml used": memory.used // MIB,
    "own process": [process.pid == os.getpid() for process in processes],
}
print(json.dumps(found))
