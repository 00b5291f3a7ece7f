"""Postpones Python's full garbage collections, each of which walks all that torch and transformers have imported."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL, _RARE = 10, 1000  # collections of the middle generation for each full one


def spare_full_collections() -> None:
    """Makes them rare while the libraries load, and on the way out. It is for processes that are ours alone."""
    gc.set_threshold(*gc.get_threshold()[:2], _RARE)
    atexit.register(gc.freeze)


def resume_full_collections() -> None:
    """Restores the usual rate. Call it before the first step, since a cycle of references can hold tensors."""
    if gc.get_threshold()[2] == _RARE:
        gc.set_threshold(*gc.get_threshold()[:2], _USUAL)


@contextmanager
def paused_collections() -> Iterator[None]:
    """Collects nothing during short work that makes many small objects and no cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
