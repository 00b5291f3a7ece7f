"""What any plugin may use beside its own interface. It does not import torch.

- here: the run's `Config`, bounds for the annotations of options, and ways to speak to the user;
- `generation`: what a back end needs that keeps a copy of the policy, in an engine or on a server.
"""

from framework.config import Config
from framework.system.bounds import BelowOne, NonNegative, NonNegativeInt, Positive, PositiveInt, Share
from framework.system.libraries import require
from framework.system.terminal import say

__all__ = ["BelowOne", "Config", "NonNegative", "NonNegativeInt", "Positive", "PositiveInt", "Share", "require", "say"]
