"""Adapts PyTorch to the suite. `worker.py` says what each function must do."""

from collections.abc import Callable
from multiprocessing.queues import Queue

import torch
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda"
MIN_REPORTED_FRACTION = 1.0


def whole_numbers(side: int = 256) -> torch.Tensor:
    """Returns a matrix of numbers from -2 to 2, whose products are exact in floating point."""
    return (torch.arange(side * side) * 7 % 5 - 2).reshape(side, side).float()


def layer(inputs: torch.Tensor) -> torch.Tensor:
    return torch.relu(inputs @ inputs) + inputs


def as_bytes(tensor: torch.Tensor) -> bytes:
    return repr(tensor.detach().to("cpu", torch.int64).tolist()).encode()


def result() -> bytes:
    inputs = whole_numbers().to(DEVICE).requires_grad_()
    outputs = layer(inputs)
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs)
    return as_bytes(outputs) + as_bytes(gradient)


def card_bytes() -> int:
    return int(max(torch.cuda.get_device_properties(0).total_memory, torch.cuda.mem_get_info()[1]))


def allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=DEVICE)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError)


def trainer(width: int = 4096) -> Callable[[], object]:
    layers = [torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(width, width, device=DEVICE)

    def step() -> float:
        optimiser.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimiser.step()
        return float(loss.item())

    return step


def cuda_graph() -> bytes:
    """Computes a result by capturing a CUDA graph and replaying it."""
    inputs = whole_numbers().to(DEVICE)
    # Run the layer once first, because cuBLAS cannot initialise during a capture.
    total = torch.zeros_like(layer(inputs))
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += layer(inputs)
    for _ in range(200):
        graph.replay()
    return as_bytes(total)


def compiled() -> bytes:
    """Computes a result with a kernel that `torch.compile` generates."""
    return as_bytes(torch.compile(layer)(whole_numbers().to(DEVICE)))


def data_loader() -> bytes:
    """Computes a result from batches that forked DataLoader workers supply in pinned memory."""
    # Use the card first, so that the workers are forked from a process that has initialised CUDA.
    weights = whole_numbers().to(DEVICE)
    loader = DataLoader(TensorDataset(whole_numbers()), batch_size=16, num_workers=4, pin_memory=True)
    return b"".join(as_bytes(batch.to(DEVICE) @ weights) for _ in range(2) for (batch,) in loader)


def double_in_place(queue: "Queue[torch.Tensor]") -> None:
    tensor = queue.get()
    tensor *= 2
    tensor.sum().item()


def shared_tensor() -> bytes:
    """Computes a result in a child process, on a tensor that the two processes share on the card."""
    tensor = whole_numbers().to(DEVICE)
    spawning = torch.multiprocessing.get_context("spawn")
    queue = spawning.Queue()
    child = spawning.Process(target=double_in_place, args=(queue,))
    child.start()
    queue.put(tensor)
    child.join()
    assert torch.equal(tensor.cpu(), 2 * whole_numbers()), "the child's write did not arrive"
    return as_bytes(tensor)
