"""Python's garbage collector, in processes that are ours alone."""

import atexit
import gc


def spare_full_collections() -> None:
    """Each one walks all that torch and transformers have imported: several as they load, and more on the way out.

    Young objects, which are what holds a step's tensors, are collected as often as ever.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
