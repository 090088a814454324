"""Measures how real models share a card. docs/check.md describes the benchmark.

`run.py` is the command. `sections.py` says what to measure, `goals.py` judges it, and `report.py` prints it.
`bench.py` runs the measurements, in one `worker.py` process for each tenant and one `monitor.py` for NVML.
"""
