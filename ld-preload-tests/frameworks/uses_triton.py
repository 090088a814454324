"""Adapts Triton to the suite. `worker.py` says what each function must do.

Triton takes its memory from PyTorch, so the functions that concern memory are PyTorch's.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from frameworks.uses_torch import (
    DEVICE,
    MIN_REPORTED_FRACTION,
    allocate,
    as_bytes,
    card_bytes,
    is_out_of_memory,
    whole_numbers,
)

__all__ = ["MIN_REPORTED_FRACTION", "allocate", "card_bytes", "is_out_of_memory", "result", "trainer"]

BLOCK = 1024


# Triton reads annotations as its own types, so the kernel has none for mypy.
@triton.jit  # type: ignore[untyped-decorator]
def descend(weights, targets, rate, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(weights + offsets)
    tl.store(weights + offsets, weight - rate * (weight - tl.load(targets + offsets)))


def result() -> bytes:
    weights = whole_numbers().to(DEVICE)
    descend[(weights.numel() // BLOCK,)](weights, weights.flip(1), 3.0, BLOCK=BLOCK)
    return as_bytes(weights)


def trainer(size: int = 1 << 27) -> Callable[[], object]:
    weights, targets = torch.zeros(size, device=DEVICE), torch.ones(size, device=DEVICE)

    def step() -> float:
        for _ in range(10):
            descend[(size // BLOCK,)](weights, targets, 1e-3, BLOCK=BLOCK)
        return float(weights[0].item())

    return step
