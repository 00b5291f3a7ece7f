"""The routers of a mixture of experts: replaying their choices, counting them, and the loss that balances them.

Families differ in how scores become weights, but each router ends its choice with a top-k over the experts. That call
is all that replay replaces, so the stock code still gathers, normalises and scales the weights, with their gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.data.example import Example
from framework.errors import UserError
from framework.model.head import ReadOut
from framework.parallel.mesh import Mesh

if TYPE_CHECKING:
    from framework.model.runner import ModelRunner

# The input stream [tokens, routed layers, k] of expert + 1, in the smallest unsigned type; 0 leaves it to the router.
ROUTING = "routing"
TURN_OFF = "train without it by model.config_overrides.output_router_logits=false"
_PROBE_TOKENS = 8


class _Choice(TorchFunctionMode):
    """One call of a router. Inside, its top-k gives the `wanted` experts, and its own for tokens that have none."""

    own: Tensor  # [tokens, k]: what the router would have chosen
    chosen: Tensor  # [tokens, k]
    logits: Tensor  # [tokens, experts]

    def __init__(self, experts: int, k: int, wanted: Tensor | None) -> None:
        super().__init__()
        self._experts, self._k, self.wanted = experts, k, wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name not in ("topk", "softmax") or args[0].shape[-1] != self._experts:
            return func(*args, **kwargs)
        scores, *others = args
        if name == "softmax":  # Gemma 4's router does not return its logits
            self.logits = scores
            return func(*args, **kwargs)
        indices = func(scores.detach(), *others, **kwargs).indices
        if indices.shape[-1] == self._k:
            self.own = self.chosen = indices.reshape(-1, self._k)
            if self.wanted is not None:
                self.chosen = torch.where(self.wanted > 0, self.wanted - 1, self.own)
            indices = self.chosen.view_as(indices)
        # Gathered even if nothing is forced, since a checkpoint's two runs must save the same tensors.
        return torch.return_types.topk((scores.gather(-1, indices), indices))


def routed_layers(body: nn.Module) -> dict[int, tuple[list[nn.Module], nn.Module]]:
    """By the number of each layer that has experts: its router, with any adapter's copies, and its experts."""
    found = {}
    for number, layer in enumerate(m for m in body.modules() if isinstance(m, GradientCheckpointingLayer)):
        if experts := [module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"]:
            found[number] = [m for m in layer.modules() if type(m).__name__.endswith(("Router", "Gate"))], experts[0]
    return found


class Routers:
    """A model's routers, of which a dense one has none. They run as stock until `check_routers` has passed them.

    When a checkpointed layer runs again, its router repeats the choice of the latest pass with gradient.
    """

    def __init__(self, body: nn.Module) -> None:
        found = routed_layers(body)
        self.layers = tuple(found)  # the numbers of those that the stream has
        parts = [part for routers, experts in found.values() for part in (*experts.modules(), *routers)]
        config = getattr(body, "config", None)
        self.experts = _size(parts, "num_experts")
        self.k = _size([*parts, config], "top_k", "num_experts_per_tok", "top_k_experts")
        self.dtype = np.min_scalar_type(self.experts)  # the stream's
        self.refusal: str | None = "has not had its routers checked" if found else "has no routed experts"
        self._stream: Tensor | None = None
        self._observer: Callable[[_Choice], None] | None = None
        self._kept: dict[int, Tensor] = {}
        self._tracker = ModuleTracker()
        for place, (routers, _) in enumerate(found.values()):
            for router in routers:
                router.forward = partial(self._route, place, router.forward)

    def __deepcopy__(self, _: Any) -> Self:
        """The copy of a model that decodes under ZeRO-3 answers to the same routers."""
        return self

    def check(self, examples: Sequence[Example]) -> None:
        """Raises UserError unless these routers can follow the streams of a script's examples."""
        for example in examples:
            parts = example.inputs, *(c.inputs for c in example.continuations)
            for stream in (inputs[ROUTING] for inputs in parts if ROUTING in inputs):
                if self.refusal:
                    raise UserError(f"row {example.row} has `{ROUTING}`, but the model {self.refusal}; leave it out")
                fits = stream.shape[1:] == (len(self.layers), self.k)
                named = np.sort(stream[stream.any(2)]).astype(int) if fits else stream
                if not fits or (np.diff(named, prepend=0, append=self.experts + 1) <= 0).any():
                    raise UserError(
                        f"row {example.row}: `{ROUTING}` needs the shape [tokens, {len(self.layers)}, {self.k}], with "
                        f"zeros or distinct experts from 1 to {self.experts} in each layer; take it from a sample"
                    )

    @contextmanager
    def forcing(self, stream: Tensor | None) -> Iterator[None]:
        """Inside, the model's tokens go to the experts of this stream, which is [..., routed layers, k]."""
        self._stream = None if stream is None else stream.flatten(0, -3)
        try:
            yield
        finally:
            self._stream = None

    @contextmanager
    def recording(self, store: Callable[[Tensor], Any]) -> Iterator[None]:
        """Surrounds one pass, and then gives `store` the choices that it made, as the stream has them."""
        chosen: list[Tensor] = []
        with self.observed(lambda choice: chosen.append(choice.chosen.short())):
            yield
        store(torch.stack(chosen, dim=1).sort().values + 1)  # sorted, so that equal choices give equal keys

    @contextmanager
    def observed(self, observer: Callable[[_Choice], None]) -> Iterator[None]:
        """Inside, `observer` gets each router's call once it has ended."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def _route(self, place: int, forward: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        if self.refusal or not (torch.is_grad_enabled() or self._observer or self._stream is not None):
            return forward(*inputs, **keywords)
        again = self._tracker.is_bw
        wanted = self._kept[place] if again else None if self._stream is None else self._stream[:, place]
        with _Choice(self.experts, self.k, wanted) as choice:
            result = forward(*inputs, **keywords)
        if torch.is_grad_enabled() and not again:
            self._kept[place] = choice.chosen.short() + 1
        if self._observer is not None:
            vars(choice).setdefault("logits", result[0])
            with torch.no_grad():
                self._observer(choice)
        return result


def _size(owners: Sequence[Any], *names: str) -> int:
    sizes = (getattr(owner, name, None) for owner in owners for name in names)
    return next((size for size in sizes if isinstance(size, int)), 0)


class RoutingSums:
    """What one rank's routers did in a step, summed on the device.

    A token counts once for each sequence that has it, so that sharing a prefix changes nothing.
    """

    def __init__(self) -> None:
        self._table: Tensor | None = None  # [routed layers, experts + 5]: the loads, and then `count`'s `values`
        self._layers: Sequence[int] = ()

    @contextmanager
    def counting(self, routers: Routers, repeats: Callable[[], Tensor]) -> Iterator[None]:
        """Surrounds one pass, whose tokens count `repeats()` times."""
        if routers.refusal:
            yield
            return
        weights, rows = repeats().double(), []
        each = weights[:, None].expand(-1, routers.k).flatten()
        nowhere, so_far = (torch.zeros_like(weights, dtype=torch.bool) for _ in range(2))

        def count(choice: _Choice) -> None:
            load = weights.new_zeros(routers.experts).index_add_(0, choice.chosen.flatten(), each)
            entropy = torch.special.entr(choice.logits.flatten(0, -2).softmax(1, dtype=torch.float32)).sum(1)
            recorded = nowhere if choice.wanted is None else choice.wanted[:, 0] > 0
            differs = (choice.chosen[:, :, None] != choice.own[:, None]).all(2).any(1)
            values = torch.stack([torch.ones_like(entropy), entropy, recorded, differs, so_far.logical_or_(differs)])
            rows.append(torch.cat([load, (values * weights).sum(1)]))

        with routers.observed(count):
            yield
        self._table = torch.stack(rows) + (0 if self._table is None else self._table)
        self._layers = routers.layers

    def metrics(self, mesh: Mesh) -> dict[str, tuple[float, float]]:
        """Each metric of the step as (sum, count). Collective; either all ranks have counted a pass or none has."""
        if self._table is None:
            return {}
        table = mesh.summed(self._table).cpu().numpy()
        loads, (tokens, entropy, recorded, differing, so_far) = table[:, :-5], table[:, -5:].T
        if not tokens.any():
            return {}
        largest, idle = loads.max(1) / loads.mean(1), (loads == 0).mean(1)
        pairs = {
            "max_load": (largest.max(), 1),
            "idle": (idle.mean(), 1),
            "entropy": (entropy.sum(), tokens.sum()),
            "disagreement/tokens": (so_far[-1], recorded[-1]),
            "disagreement/choices": (differing.sum(), recorded.sum()),
        }
        for name, values in (("max_load", largest), ("idle", idle)):
            pairs |= {f"{name}/{layer}": (value, 1) for layer, value in zip(self._layers, values, strict=True)}
        return {f"experts/{name}": (float(total), float(count)) for name, (total, count) in pairs.items()}


def check_routers(policy: "ModelRunner") -> None:
    """Passes the policy's routers if forcing works on them, and otherwise notes why not. Collective.

    A sequence runs twice. The second time its first half is forced to the experts that it chose, in another order,
    which must change nothing, and its second half to others, which must get it with some weight.
    """
    routers, half = policy.routers, _PROBE_TOKENS // 2
    if not routers.layers:
        return
    stock = _given_to_experts(policy, None)
    routers.refusal = "does not hand its experts a top-k of its routers' scores, once for each layer"
    if len(stock) != len(routers.layers) or any(own.shape != (_PROBE_TOKENS, routers.k) for own, _ in stock):
        return
    shifts = (torch.arange(_PROBE_TOKENS) - half + 1).clamp(min=0)[:, None, None]
    wanted = (torch.stack([own.flip(1) for own, _ in stock], dim=1) + shifts) % max(routers.experts, 1)
    refusal, routers.refusal = routers.refusal, None
    chosen, weights = (torch.stack(parts, dim=1) for parts in zip(*_given_to_experts(policy, wanted + 1), strict=True))
    # Only the first routed layer's input is the same to the last bit.
    if not (chosen.equal(wanted) and weights[:half, 0].flip(1).allclose(stock[0][1][:half], rtol=0.02)):
        routers.refusal = refusal
    elif not weights.all():
        routers.refusal = "gives no weight to an expert outside the groups that its router chose"


def _given_to_experts(policy: "ModelRunner", stream: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The indices and weights that the experts of each layer are called with, for one short sequence."""
    shard, calls = policy.probe(torch.arange(_PROBE_TOKENS), inputs={} if stream is None else {ROUTING: stream}), []

    def note(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        given = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        if len(given) == 3 and not given[1].is_floating_point():
            calls.append((given[1].flatten(0, -2), given[2].flatten(0, -2)))

    with policy.frozen(), ExitStack() as hooks:
        for _, experts in routed_layers(policy.source.family.body(policy.model)).values():
            hooks.enter_context(experts.register_forward_pre_hook(note, with_kwargs=True))
        policy.read(shard, ReadOut())
    return [(indices.cpu(), weights.float().cpu()) for indices, weights in calls]


def replays(
    policy: "ModelRunner", setting: Literal["auto"] | bool, reported: bool, note: Callable[[str], None]
) -> bool:
    """Whether a run with this `algo.routing_replay` replays, given whether its back end reports the routing."""
    routers = policy.routers
    if setting is False or (setting == "auto" and not routers.layers):
        return False
    if routers.refusal is None and reported:
        return True
    cause = "the generation back end does not report its routing (generation=local does)"
    if routers.refusal is not None:
        cause = f"`{policy.source.config.model_type}` {routers.refusal}"
    if setting is True:
        raise UserError(f"algo.routing_replay=true, but {cause}; set algo.routing_replay=false")
    note(f"the sampler's choice of experts is not replayed in training, since {cause}")
    return False


def balancing_weight(config: Any) -> float:
    """The weight that a text config gives the load-balancing loss, or 0 if it does not ask for it."""
    if not getattr(config, "output_router_logits", False):
        return 0.0
    if getattr(config, "router_aux_loss_coef", None) is None or not getattr(config, "num_experts_per_tok", None):
        raise UserError(f"`{config.model_type}` asks for the routers' loss, and its config has none; {TURN_OFF}")
    return config.router_aux_loss_coef


def router_sums(logits: Sequence[Tensor], repeats: Tensor, chosen: int) -> Tensor:
    """[3, experts]: the tokens that choose each expert, their probabilities for it, and how many there are in all.

    `logits` has each layer's [tokens, experts], and a token counts `repeats` times. It chooses `chosen` experts.
    """
    experts = logits[0].shape[-1]
    choices, probabilities = repeats.new_zeros(experts), []
    for own in (layer.reshape(-1, experts) for layer in logits):
        choices.index_add_(0, own.detach().topk(chosen).indices.T.flatten(), repeats.repeat(chosen))
        # Computed again in backward, or a float32 softmax of every layer would be held until then.
        probabilities.append(checkpoint(_probabilities, own, repeats, use_reentrant=False, preserve_rng_state=False))
    return torch.stack([choices, torch.stack(probabilities).sum(0), (len(logits) * repeats.sum()).expand(experts)])


def balancing_loss(whole: Tensor, part: Tensor) -> Tensor:
    """Some tokens' share of the load-balancing loss (Fedus et al., 2022), from the whole step's sums and their own.

    loss = experts * sum over experts of (the share of tokens that choose it) * (its mean probability)

    As in transformers, both are means over all layers. Only the probability has a gradient.
    """
    choices, _, count = whole
    return len(choices) * (choices / count.clamp(min=1).square() * part[1]).sum()


def _probabilities(logits: Tensor, repeats: Tensor) -> Tensor:
    return (logits.softmax(1, dtype=torch.float32) * repeats[:, None]).sum(0)
