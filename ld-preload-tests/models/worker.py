"""Runs in one tenant's process. It keeps some models loaded, and runs them when `bench.py` calls."""

import contextlib
import importlib
import traceback
from collections.abc import Callable

from harness import serving, timing
from harness.timing import Progress, Step
from models.catalog import MODELS

WARM_UP_STEPS = 3


class Runner:
    """Holds the loaded models. `start`, `keep_models`, `run` and `time_steps` are served to the benchmark."""

    build: Callable[[str], Step]
    release_memory: Callable[[bool], None] | None = None

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.failures: dict[str, str] = {}

    def start(self, models: list[str], is_simulated: bool) -> None:
        """Initialises CUDA, and imports the packages that `models` will need."""
        if is_simulated:
            from models import simulated_models

            simulated_models.start()
            self.build = simulated_models.build
            return
        from models import torch_models

        torch_models.start()
        self.build, self.release_memory = torch_models.build, torch_models.release_memory
        for module in (module for model in models for module in MODELS[model].modules):
            # Ignore a broken package here. Building its model will fail, and that model's rows say why.
            with contextlib.suppress(Exception):
                importlib.import_module(module)

    def keep_models(self, models: list[str]) -> None:
        """Loads these models and drops the rest, because the card cannot hold all of them in each worker."""
        has_dropped = not self.steps.keys() <= set(models)
        self.steps = {model: self.steps[model] for model in models if model in self.steps}
        self.release_cache(has_dropped)
        for model in models:
            if model not in self.steps:
                try:
                    self.steps[model] = self.build_and_warm_up(model)
                except Exception as error:  # noqa: BLE001 - The other models can still run.
                    traceback.print_exc()
                    self.failures[model] = serving.describe(error)
                self.release_cache()

    def build_and_warm_up(self, model: str) -> Step:
        step = self.build(model)
        for _ in range(WARM_UP_STEPS):
            step()
        return step

    def release_cache(self, has_dropped_models: bool = False) -> None:
        if self.release_memory:
            self.release_memory(has_dropped_models)

    def step_of(self, model: str) -> Step:
        """Returns a loaded model's step, or raises an error that says why the model did not load."""
        if model not in self.steps:
            raise RuntimeError(f"{model} did not load: {self.failures.get(model, 'see standard error')}")
        return self.steps[model]

    def run(
        self,
        model: str,
        start_at: float,
        measure_from: float,
        stop_at: float,
        requests_per_second: float | None,
    ) -> Progress:
        progress = timing.run_steps(self.step_of(model), start_at, measure_from, stop_at, requests_per_second)
        self.release_cache()
        return progress

    def time_steps(self, model: str, count: int) -> float:
        return timing.time_steps(self.step_of(model), count)


if __name__ == "__main__":
    runner = Runner()
    serving.serve(runner.start, runner.keep_models, runner.run, runner.time_steps)
