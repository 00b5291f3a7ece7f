"""What any plugin may use beside its own interface. It does not import torch.

- here: the run's `Config`, bounds for the annotations of options, which way a metric is better, loading what a
  setting names, hiding secrets, and ways to speak to the user;
- `generation`: what a back end needs that keeps a copy of the policy, in an engine or on a server;
- `tracking`: what a tracker may read of a run.
"""

from framework.config import Config
from framework.config.registry import load
from framework.config.run import MetricName, better_sign
from framework.report.run_folder import check_mode
from framework.system.bounds import BelowOne, NonNegative, NonNegativeInt, Positive, PositiveInt, Share
from framework.system.libraries import install_command, require
from framework.system.process import in_background
from framework.system.redaction import masked, redacted
from framework.system.terminal import say

__all__ = [
    "BelowOne",
    "Config",
    "MetricName",
    "NonNegative",
    "NonNegativeInt",
    "Positive",
    "PositiveInt",
    "Share",
    "better_sign",
    "check_mode",
    "in_background",
    "install_command",
    "load",
    "masked",
    "redacted",
    "require",
    "say",
]
