"""LoRA through PEFT: where an adapter goes, adding it, switching it off, and merging.

The functions at the end look through an adapter's layers at the stock model, and work as well on a model without any.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from framework.config.model import PeftConfig
from framework.errors import UserError, first_line
from framework.model.experts import adapt_without_merging, stacks
from framework.model.source import ModelSource
from framework.model.stored import StoredAdapter, size_mismatch
from framework.model.zero3 import full_shape, gathered

TRAINED = "default"  # PEFT's name for the adapter that is trained
_FUSED = "gate_up_proj"
_HALVES = ("gate_proj", "w1"), ("up_proj", "w3")
_ALSO_CALLED = {_FUSED: (*_HALVES[0], *_HALVES[1], "input_linear"), "down_proj": ("w2", "output_linear")}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on a stock model."""

    wrapper: Any  # the PeftModel; its layers sit inside the stock model, which is the one that is called
    new: bool  # or else it was loaded
    # The stock parameters that a saved adapter gave values, under their names in its file. It is saved with them.
    carried: Mapping[str, nn.Parameter] = field(default_factory=dict)

    @classmethod
    def attach(
        cls,
        model: Any,
        source: ModelSource,
        settings: PeftConfig,
        train_embeddings: bool,
        resumed: Collection[str] = (),
        frozen: Collection[str] = (),
    ) -> "Adapter":
        """Puts the source's adapter on the model, or else a new one, drawn from torch's global generator.

        `resumed` names the parameters of the checkpoint that will be loaded, and `frozen` is `model.freeze`.
        """
        from peft import get_peft_model

        stored = source.stored_adapter
        if stored is None:
            try:
                where = Targets(model, source.family.body(model), head_of(model)).arguments(settings, resumed, frozen)
                config = _lora_config(model, source, settings, train_embeddings, where)
                wrapper = get_peft_model(model, config, autocast_adapter_dtype=False)
            except (ValueError, TypeError, re.error) as error:
                raise UserError(f"peft.target_modules={settings.target_modules}: {first_line(error)}") from error
            _make_ready(model, settings.dropout)
            return cls(wrapper, True)
        if source.classifier and settings.name != "none":
            raise UserError(
                f"{stored.key}={stored.path} is a language model's adapter, with no score to train; use peft=none, "
                "or start from the merged model"
            )
        if train_embeddings:
            raise UserError(f"tokens cannot be added while continuing {source.adapter}; use peft=none")
        carried = stored.base_parameters(model)
        ends = nn.ModuleList([model.get_input_embeddings(), head_of(model)])
        read = ends.parameters() if stored.settings.get("trainable_token_indices") else ()
        with gathered([*carried.values(), *read], write=True):
            wrapper = _load(model, stored)
        if settings.name != "none" and getattr(wrapper.peft_config[TRAINED], "target_modules_to_tie", None):
            raise UserError(
                f"{stored.key}={stored.path} shares one LoRA between the embeddings and the LM head, which training "
                "would part; merge it with PEFT's merge_and_unload, and give that model"
            )
        _make_ready(model, settings.dropout)
        return cls(wrapper, False, carried)

    @contextmanager
    def as_started(self) -> Iterator[None]:
        """Inside, a new adapter is switched off, so the model computes what it did before the first step.

        One that is continued stays on. Its start is kept by `LaggingWeights`, if it is needed after the first step.
        """
        trainable = [(parameter, parameter.requires_grad) for parameter in self.wrapper.parameters()]
        try:
            with self.wrapper.disable_adapter() if self.new else nullcontext():
                yield
        finally:
            for parameter, flag in trainable:  # PEFT sets these as a side effect
                parameter.requires_grad_(flag)

    def weights(self) -> dict[str, Tensor]:
        """Copies of all that PEFT needs to load the adapter, on the host and under its names. Collective."""
        from peft import get_peft_model_state_dict

        named = self.wrapper.named_parameters(remove_duplicate=False)
        state = {name: _on_host(value) for name, value in named if value.requires_grad or TRAINED in name.split(".")}
        saved = get_peft_model_state_dict(self.wrapper, state, TRAINED, save_embedding_layers=False)
        return saved | {name: _on_host(value) for name, value in self.carried.items() if name not in saved}

    def fold_in(self) -> None:
        """Merges the adapter into the weights, and leaves a stock model. Its whole modules replace the model's."""
        self._check_same_model()
        model = self.wrapper.get_base_model()
        tied = is_tied(model)
        for layer in model.modules():
            if "base_layer" in dict(layer.named_children()):
                with gathered(layer.parameters(), write=True):
                    layer.merge()
        self.wrapper.merge_and_unload()  # a plain unload would put the original modules back
        set_tying(model.config, tied)

    def check_mergeable(self) -> None:
        """Raises UserError if adding the adapter to copies of the weights would not give the same model."""
        self._check_same_model()
        if any(layer.lora_variant or any(layer.lora_bias.values()) for layer in lora_layers(self.wrapper)):
            raise UserError("only a plain LoRA adapter can be merged here, not DoRA or its like; merge it with PEFT")

    def _check_same_model(self) -> None:
        """Raises UserError if no weights of the stock model could stand for the adapter."""
        model, config = self.wrapper.get_base_model(), self.wrapper.peft_config[TRAINED]
        ends = model.get_input_embeddings(), head_of(model)
        tokens = [getattr(getattr(end, "token_adapter", None), "trainable_tokens_delta", None) for end in ends]
        if is_tied(model) and (lora_layers(nn.ModuleList(ends)) or tokens[0] is not tokens[1]):
            raise UserError(
                "an adapter on tied embeddings cannot be merged into them; keep it an adapter (peft=lora, without "
                "peft.merge), or train the embeddings and the LM head by peft.modules_to_save, not peft.target_modules"
            )
        if config.layer_replication:
            raise UserError("an adapter with layer_replication has more layers than its model; keep it, by peft=lora")


def _on_host(parameter: nn.Parameter) -> Tensor:
    with gathered([parameter]):
        return parameter.data.to("cpu", copy=True)


def _load(model: Any, stored: StoredAdapter) -> Any:
    """The model under a saved adapter, all of whose factors must find their place."""
    from peft import LoraConfig, PeftModel

    name = f"{stored.key}={stored.path}"
    remedy = "check its adapter_config.json, and that base_model_name_or_path there is the model that it was trained on"
    try:
        config = LoraConfig.from_pretrained(stored.folder)
        config.inference_mode = False
        wrapper = PeftModel(model, config, TRAINED, autocast_adapter_dtype=False)
        report = wrapper.load_adapter(stored.folder, TRAINED, True, "cpu", autocast_adapter_dtype=False)
    except (ValueError, TypeError, LookupError, NotImplementedError) as error:
        raise UserError(f"{name} does not fit {stored.base} ({first_line(error)}); {remedy}") from error
    except RuntimeError as error:
        if found := size_mismatch(error):
            raise UserError(f"{name} does not fit {stored.base} ({found}); {remedy}") from error
        raise
    if unused := sorted(key for key in report.unexpected_keys if ".lora_" in key):
        raise UserError(f"{name} has {unused[0]} ({len(unused)} in all), which would be left out; {remedy}")
    return wrapper


def _lora_config(model: Any, source: ModelSource, settings: PeftConfig, train_embeddings: bool, where: Any) -> Any:
    """`where` has the arguments that say what the adapter goes on."""
    from peft import LoraConfig

    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), head_of(model)
    saved = [*settings.modules_to_save, *((names[embeddings], names[head]) if train_embeddings else ())]
    ends_saved = any(names[end].endswith(name) for end in (embeddings, head) for name in saved)
    # PEFT's tied copy of a head has no bias.
    tie = ends_saved and embeddings.weight is head.weight and head.bias is None
    # A tied head is trained whole, which leaves nothing for LoRA to add.
    excluded = [*where["exclude_modules"], *([names[head]] if tie else [])]
    return LoraConfig(
        task_type="SEQ_CLS" if source.classifier else "CAUSAL_LM",
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=0.0 if where.get("target_parameters") else settings.dropout,  # which PEFT would refuse to load
        use_rslora=settings.use_rslora,
        modules_to_save=list(dict.fromkeys(saved)) or None,
        ensure_weight_tying=tie,
        **where | {"exclude_modules": excluded or None},
    )


def _make_ready(model: Any, dropout: float) -> None:
    for layer in lora_layers(model):
        adapt_without_merging(layer)
        layer.lora_dropout.update(
            {name: nn.Dropout(dropout) if dropout else nn.Identity() for name in layer.lora_dropout}
        )


class Targets:
    """The places in a stock model that can take an adapter, and those of them that `peft.target_modules` finds.

    | Entry | Finds |
    |---|---|
    | `all-linear` | the language model's linear layers and routed experts, but no router and no head |
    | the end of a layer's name | such layers of the language model; if it has none, those of a tower or a projector |
    | the end of a block's name, such as `connector` | the linear layers and experts inside it |
    | a regular expression, in place of the list | every layer that it matches |

    A stack of experts also answers to the names of a dense MLP's layers, and to those in its makers' files.
    """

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


def lora_layers(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(getattr(child, "lora_A", None), nn.ModuleDict)]


def stock_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, list[Any]]]:
    """Each module with the prefix of its tensors' names in the stock model, and the adapter's layers around it."""
    module, layers = _unwrapped(module)
    yield prefix, module, layers
    for name, child in module.named_children():
        yield from stock_modules(child, f"{prefix}{name}.")


def stock_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, list[Any]]]:
    """Each parameter under its name in the stock model, with the adapter's layers that change it."""
    for prefix, module, layers in stock_modules(model):
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, parameter, [one for one in layers if getattr(one, "parameter_name", "weight") == name]


def merged_value(parameter: nn.Parameter, layers: list[Any], dtype: torch.dtype) -> Tensor:
    """A copy of a weight with its adapters added. Merging in place and undoing it would wear it down by rounding."""
    value: Tensor = parameter.data
    if (state := getattr(parameter, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        value = dequantize_4bit(value, state).to(dtype)
    for layer in layers:
        if hasattr(layer, "trainable_tokens_delta"):
            value = layer.get_merged_weights([TRAINED])
        else:
            value = value + layer.get_delta_weight(TRAINED)
    return value if layers else value.clone()


def is_classifier(model: Any) -> bool:
    return model.get_output_embeddings() is None and hasattr(model, "score")


def head_of(model: Any) -> Any:
    """A language model's LM head, or the layer that gives a classifier's scores."""
    return model.score if is_classifier(model) else model.get_output_embeddings()


def is_tied(model: Any) -> bool:
    """Whether the embeddings and the LM head are one weight. An adapter may part what the config ties."""
    embeddings, head = (_unwrapped(end)[0] for end in (model.get_input_embeddings(), head_of(model)))
    return embeddings.weight is head.weight


def set_tying(config: Any, tied: bool) -> None:
    for part in (config, config.get_text_config()):
        if bool(getattr(part, "tie_word_embeddings", tied)) != tied:
            part.tie_word_embeddings = tied


def _unwrapped(module: nn.Module) -> tuple[nn.Module, list[Any]]:
    """The module that stands for the stock one inside PEFT's wrappers, and those of them that add to its weight."""
    layers = []
    while True:
        inner = dict(module.named_children())
        if "base_layer" in inner:
            layers.append(module)
            module = inner["base_layer"]
        elif "token_adapter" in inner:
            module = inner["token_adapter"]
        elif "original_module" in inner:
            module = module.get_submodule(f"modules_to_save.{TRAINED}")
        else:
            return module, layers
