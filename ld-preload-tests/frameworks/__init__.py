"""Checks that PyTorch, JAX, CuPy and Triton work under aliquot. docs/check.md describes the suite.

`run.py` is the command, and `rows.py` has the checks. Those call `worker.py` in other processes, through
`worker_pool.py`. Each `uses_*.py` adapts one framework.
"""
