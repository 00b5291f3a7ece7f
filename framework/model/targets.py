"""What a new LoRA adapter goes on: `peft.target_modules`, turned into PEFT's modules and parameters.

| Entry | Finds |
|---|---|
| `all-linear` | the language model's linear layers and routed experts, but no router and no head |
| the end of a layer's name | such layers of the language model; if it has none, those of a tower or a projector |
| the end of a block's name, such as `connector` | the linear layers and experts inside it |
| a regular expression, in place of the list | every layer that it matches |

A stack of experts also answers to the names of a dense MLP's layers, and to those in its makers' files.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from framework.config.model import PeftConfig
from framework.errors import UserError
from framework.model.experts import stacks
from framework.model.zero3 import full_shape

_FUSED = "gate_up_proj"
_HALVES = ("gate_proj", "w1"), ("up_proj", "w3")
_ALSO_CALLED = {_FUSED: (*_HALVES[0], *_HALVES[1], "input_linear"), "down_proj": ("w2", "output_linear")}


class Targets:
    """The places in a stock model that can take an adapter, each under its full name."""

    def __init__(self, model: Any, body: nn.Module, head: nn.Module) -> None:
        self._modules = modules = dict(model.named_modules())
        self._stacks = {f"{name}.{stack}" for name, module in modules.items() for stack in stacks(module)}
        weights = {name: dict(module.named_parameters(recurse=False)).get("weight") for name, module in modules.items()}
        self._layers = {name for name, weight in weights.items() if weight is not None and len(full_shape(weight)) > 1}
        self._layers -= {_owner(stack) for stack in self._stacks}
        self._routers = _inside(
            self._layers, [f"{_owner(_owner(stack))}.{word}" for stack in self._stacks for word in ("gate", "router")]
        )
        inside = {*body.modules(), head}
        self._language = {name for name in self._layers if modules[name] in inside}
        self._language |= {stack for stack in self._stacks if modules[_owner(stack)] in inside}
        linear = {name for name in self._layers if isinstance(modules[name], nn.Linear | Conv1D)}
        self._usual = {name for name in linear - self._routers if modules[name] is not head} | self._stacks
        if model.config.model_type in ("falcon_h1", "nemotron_h"):  # where a fused kernel reads this weight itself
            self._usual = {name for name in self._usual if not name.endswith(".out_proj")}

    def arguments(self, peft: PeftConfig, resumed: Collection[str], frozen: Collection[str]) -> dict[str, Any]:
        """The arguments of `LoraConfig` that say where the adapter goes. The last two are as for `_as_resumed`."""
        wanted = peft.target_modules
        is_pattern = isinstance(wanted, str) and wanted != "all-linear"
        found = {entry: self._find(entry, is_pattern) for entry in ([wanted] if isinstance(wanted, str) else wanted)}
        asked = set[str]().union(*found.values())
        chosen = self._as_resumed(asked, resumed, frozen) if any(".lora_" in name for name in resumed) else asked
        if is_pattern and chosen == asked and not (chosen and self._stacks):
            return {"target_modules": wanted, "exclude_modules": []}

        whole = _inside(self._stacks, [name for name in self._modules if _ends(name, peft.modules_to_save)])
        experts = chosen & self._stacks - whole
        fused = {stack for stack in experts if stack.endswith(f".{_FUSED}")}
        _check_halves({entry.rpartition(".")[2] for entry, places in found.items() if places & fused})
        # Most routers are no linear layers, and Llama 4's gives a pair: it is their weight that PEFT can adapt.
        bare = {name for name in chosen & self._routers if "Linear" not in type(self._modules[name]).__name__}
        modules = chosen - self._stacks - bare
        # The names are saved with the adapter, so they stay short where they can.
        names = {name.rpartition(".")[2] for name in modules & found.get("all-linear", set())}
        names |= {entry for entry in found if any(_ends(name, [entry]) for name in modules)}
        names |= {name for name in modules if not _ends(name, names)}
        # Two matrices in one get the rank of both, as they do where PEFT finds them by itself.
        doubled = {rf".*\.{re.escape('.'.join(stack.split('.')[-2:]))}" for stack in fused}
        return {
            "target_modules": sorted(names | {entry for entry, places in found.items() if not places}),
            "exclude_modules": [name for name in self._modules if name not in modules and _ends(name, names)],
            "target_parameters": sorted(experts | {f"{name}.weight" for name in bare}) or None,
            "rank_pattern": dict.fromkeys(doubled, 2 * peft.r),
            "alpha_pattern": dict.fromkeys(doubled, 2 * peft.alpha),
        }

    def _find(self, entry: str, is_pattern: bool) -> set[str]:
        if entry == "all-linear":
            return self._usual & self._language

        def matches(name: str) -> bool:
            return bool(re.fullmatch(entry, name)) if is_pattern else _ends(name, [entry])

        found = set(filter(matches, self._layers))
        for stack in self._stacks:
            owner, _, own = stack.rpartition(".")
            words = own, *_ALSO_CALLED.get(own, ())
            if any(matches(f"{owner}{number}.{word}") for word in words for number in ("", ".0")):
                found.add(stack)
        if is_pattern:
            return found
        found = found or _inside(self._usual, filter(matches, self._modules))
        return found & self._language or found

    def _as_resumed(self, asked: set[str], resumed: Collection[str], frozen: Collection[str]) -> set[str]:
        """The places of the adapter that a checkpoint with these parameters began with. `frozen` is `model.freeze`.

        Earlier releases read the same entries otherwise: they took some routers, and left out towers and some experts.
        """
        held = {name.partition(".lora_")[0].removeprefix("model.").replace(".base_layer", "") for name in resumed}

        def was_adapted(place: str) -> bool:
            module = _owner(place) if place in self._stacks else place
            factor = f".{module}.lora_A.default.weight."  # a checkpoint has none that is frozen
            return module in held or any(fnmatchcase(factor, f"*.{pattern}.*") for pattern in frozen)

        absent = [kind for kind in (asked & self._stacks, asked - self._language) if not any(map(was_adapted, kind))]
        return asked.difference(*absent) | held & self._layers


def _check_halves(words: set[str]) -> None:
    """Raises UserError if the words that found the experts' fused matrices name only one half of them."""
    for half, other in (_HALVES, _HALVES[::-1]):
        if words and words <= set(half):
            raise UserError(
                f"peft.target_modules has {min(words)} but not {other[0]}, and the experts keep the two in one matrix; "
                "name both, or neither"
            )


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _ends(name: str, ends: Iterable[str]) -> bool:
    return f".{name}".endswith(tuple(f".{end}" for end in ends))


def _inside(names: Iterable[str], blocks: Iterable[str]) -> set[str]:
    starts = tuple(f"{block}." for block in blocks)
    return {name for name in names if f"{name}.".startswith(starts)}
