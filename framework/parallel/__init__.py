"""Sequence parallelism: layouts, plans, exchanges and kernels."""
