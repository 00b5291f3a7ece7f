"""What a run's identity needs to know of the plugins that it names: their files, and their options' defaults."""

import hashlib
import importlib.util
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework import registry
from framework.config import Config
from framework.config.section import option_parameters
from framework.errors import UserError
from framework.loss.needs import Needs


def code_digests(config: Config) -> dict[str, str]:
    """A digest of each file that the settings name as `file.py:name` or `package.module:name`, under its path."""
    rewards = [*config.reward.functions, *(options.get("function") for options in config.reward.params.values())]
    algo = config.algo
    others = [algo.loss, algo.advantages, algo.group_filter, *algo.reward_shaping, *config.callbacks.names]
    others += [config.sampler.name, config.generation.name, config.collator.name, config.optim.name]
    others += [config.model.family, config.teacher.family]
    # An agent's options may name code too, as `env.tools` does.
    agent = _texts([config.env.name, config.env.function, config.env.options])
    digests = {}
    for where in filter(None, (str(name).rpartition(":")[0] for name in (*rewards, *others, *agent))):
        with suppress(Exception):  # the file may be gone, and looking for a module runs its package's code
            is_module = not where.endswith(".py") and all(map(str.isidentifier, where.split(".")))
            spec = importlib.util.find_spec(where) if is_module else None
            file = spec.origin if spec and spec.origin else where
            digests[file] = hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()
    return digests


def _texts(value: Any) -> list[str]:
    """The strings in nested lists and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def option_defaults(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the options of the sampler, optimizer or loss that a group's values choose, under dotted keys."""
    parameters = {}
    with suppress(UserError):
        if group == "sampler":
            sampler = registry.load("samplers", values["name"], group)
            parameters = option_parameters(sampler, 2 if hasattr(sampler, "next_batch") else 3)
        elif group == "optim":
            parameters = option_parameters(registry.load("optimizers", values["name"], group), 1)
        elif group == "algo":
            loss = registry.load("losses", values["loss"] or values["name"], group)
            parameters = option_parameters(getattr(loss, "needs", Needs()).advantages, 1) | option_parameters(loss, 1)
    defaults = {f"{group}.{name}": p.default for name, p in parameters.items() if p.default is not p.empty}
    return dict(json.loads(json.dumps(defaults, default=repr)))
