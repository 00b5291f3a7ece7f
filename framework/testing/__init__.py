"""For the tests of plugins: tiny models, real ranks on the CPU, and the check that a layout changes nothing."""

from framework.testing.parity import LAYOUTS, Update, assert_close, assert_same_update, train
from framework.testing.ranks import Ranks
from framework.testing.tiny import tiny_model, tiny_rows

__all__ = ["LAYOUTS", "Ranks", "Update", "assert_close", "assert_same_update", "tiny_model", "tiny_rows", "train"]
