"""Optimizers. Each is built from torch's groups of parameters, which have their own `lr` and `weight_decay`."""
