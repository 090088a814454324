"""Adapts JAX to the suite. `worker.py` says what each function must do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

# Without this, JAX would quietly fall back to the CPU.
jax.config.update("jax_platforms", "cuda")

# JAX reports only the part of the card that it takes in advance, which is 75%.
MIN_REPORTED_FRACTION = 0.6


def layer(inputs: jax.Array) -> jax.Array:
    return jax.nn.relu(inputs @ inputs) + inputs


def result() -> bytes:
    inputs = (jnp.arange(256 * 256) * 7 % 5 - 2).reshape(256, 256).astype(jnp.float32)
    gradient = jax.grad(lambda inputs: layer(inputs).sum())(inputs)
    return bytes(jnp.stack([jax.jit(layer)(inputs), gradient]).astype(jnp.int32).tobytes())


def card_bytes() -> int:
    return int(jax.devices()[0].memory_stats()["bytes_limit"])


def allocate(size: int) -> jax.Array:
    return jnp.zeros((size >> 20, 1 << 18), jnp.float32).block_until_ready()


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def trainer(width: int = 4096) -> Callable[[], object]:
    batch, weights = jax.random.normal(jax.random.key(0), (2, width, width)) / width**0.5

    def loss(weights: jax.Array, batch: jax.Array) -> jax.Array:
        return jnp.square(jax.nn.relu(jax.nn.relu(batch @ weights) @ weights) @ weights).mean()

    update = jax.jit(lambda weights, batch: weights - 1e-3 * jax.grad(loss)(weights, batch))

    def step() -> None:
        nonlocal weights
        weights = update(weights, batch).block_until_ready()

    return step
