"""A loaded model as the rest of the framework sees it.

`ModelWithHead` is the one module that DeepSpeed wraps. `ModelRunner` runs it on shards, decodes with it, and hands out
its weights.
"""

import copy
import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from framework.data.picture import Picture
from framework.data.tokenize.grammar import Grammars
from framework.model.adapter import (
    TRAINED,
    Adapter,
    head_of,
    is_classifier,
    lora_layers,
    merged_value,
    stock_parameters,
)
from framework.model.family import Family, both_ways, input_streams
from framework.model.head import DeferredLogits, Head, HeadSettings, ReadOut, ScoreHead
from framework.model.loss_parameters import LossParameters
from framework.model.packed_weights import packed_weights
from framework.model.routers import ROUTING, Routers, router_sums
from framework.model.source import ModelSource
from framework.model.tower import ROTARY, Features, Remembered, Tower
from framework.model.zero3 import gathered, is_sharded
from framework.parallel.forest import Forest, Segment
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.mesh import Mesh
from framework.parallel.mixer import Mixer, PackMixer
from framework.parallel.shard import Pack, PictureShare, Shard, Variant

_STORED_PREFIX = "model"  # part of the checkpoint format

# `ModelWithHead`, called as (ids [1, tokens], positions [1, tokens], mixer, the tokens to read) for their logits
Decode = Any


class ModelWithHead(nn.Module):
    """Runs the stock model's body on a shard, and reads the targets off its hidden states with our head."""

    def __init__(self, model: Any, family: Family, adapter: Adapter | None, chunk: int, dropout: bool = False) -> None:
        super().__init__()
        self.model = model
        self._family, self._dropout = family, dropout
        self._records_routers = getattr(model.config.get_text_config(), "output_router_logits", False)
        stock, logits = head_of(model), HeadSettings(family.logit_scale, family.logit_softcap, chunk)
        kind = ScoreHead if is_classifier(model) else Head
        self.head = kind(stock, TRAINED if adapter else None, logits)
        self.starting_head = kind(stock, None, logits) if adapter and adapter.new else None
        self.loss: LossParameters | None = None  # the trainer gives the policy those that its loss owns
        self.tower: Tower | None = None  # the last child, since ZeRO-3 gives a shared parameter to the last leaf

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Without `dropout` the stock layers stay in evaluation mode, which is what turns noise off.

        No setting is changed, since one that looks like noise may be none: PhiMoE's jitter is also a threshold.
        """
        super().train(mode)
        if mode and not self._dropout:
            self.model.eval()
            for layer in lora_layers(self.model):  # peft.dropout is a setting of its own
                layer.training = True
                layer.lora_dropout.train()
        return self

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that get a gradient, under their names in a checkpoint. The heads only share the model's."""
        named = self.model.named_parameters(prefix=_STORED_PREFIX)
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def forward(
        self,
        ids: Tensor,  # [rows, length]
        positions: Tensor,  # [rows, length]
        mixer: Mixer | None,
        predictors: Tensor,  # [targets], into the flattened ids
        labels: Tensor | None = None,  # [targets]
        read_out: ReadOut = ReadOut(),  # noqa: B008
        starting: bool = False,
        repeats: Tensor | None = None,  # [tokens]
        inputs: Mapping[str, Tensor] | None = None,  # each [rows, length]
        features: Features | PictureShare | None = None,  # or the pictures to compute them from
    ) -> Any:
        """The head's result at `predictors`; and with `repeats`, the routers' sums over tokens that count so often.

        With no mixer, the stock model's own logits for one row, or with `repeats` its routers' loss, to compare with.
        """
        # Every stream is always given, so that what a rank runs does not depend on its own rows.
        given: dict[str, Any] = {name: torch.zeros_like(ids) for name in input_streams(self._family)}
        given |= {**(inputs or {}), "input_ids": ids, "use_cache": False}
        if mixer is None:
            with self._seeing(given, features) as given:
                return self._stock(given, predictors, routers=repeats is not None)
        if self.tower is not None and self.tower.both_ways:
            given["both_ways"] = both_ways(self._family)
        routing = {"output_router_logits": repeats is not None} if self._records_routers else {}
        with self._seeing(given | {"position_ids": positions}, features) as given:
            out = self._family.body(self.model)(**given, mixer=mixer, **routing)
        head = self.starting_head if starting and self.starting_head else self.head
        result = head(hidden := out[0].flatten(0, 1).index_select(0, predictors), labels, read_out)
        if self.loss is not None and labels is not None:
            result = self.loss(hidden, result)
        if repeats is None:
            return result
        return result, router_sums(out.router_logits, repeats, self.model.config.get_text_config().num_experts_per_tok)

    def encode(self, picture: Picture) -> Tensor:
        """A picture's features, for decoding with whole weights: [its tokens, width]."""
        assert self.tower is not None
        return self.tower(self.model.get_input_embeddings().weight.new_zeros(()), [picture], {})

    def _stock(self, given: dict[str, Any], predictors: Tensor, routers: bool) -> Any:
        if routers:
            return getattr(self.model(**given), "aux_loss", None)
        if is_classifier(self.model):  # whose own forward pass gives only the last token's
            return self.model.score(self.model.base_model(**given)[0][0, predictors]).float()
        logits = self.model(**given, logits_to_keep=predictors).logits[0]
        return (logits if len(logits) == len(predictors) else logits[predictors]).float()

    @contextmanager
    def _seeing(self, given: dict[str, Any], features: Features | PictureShare | None) -> Iterator[dict[str, Any]]:
        """Gives the body's arguments as pictures change them. Inside, it sees their features."""
        if (offsets := given.pop(ROTARY, None)) is not None:
            given["position_ids"] = given["position_ids"] + offsets.permute(2, 0, 1)
        if self.tower is None or features is None:
            yield given
            return
        features = self.tower.features(features) if isinstance(features, PictureShare) else features
        with self.tower.showing(given["input_ids"], features) as ids:
            yield given | {"input_ids": ids}


class ModelRunner:
    """A loaded model, which may be the policy or a frozen reference. Under ZeRO-3 every method is collective."""

    grammars: Grammars  # the policy's, over the run's vocabulary; `load_policy` sets it

    def __init__(
        self, module: ModelWithHead, source: ModelSource, adapter: Adapter | None, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        self.module, self.source, self.adapter, self.mesh, self.dtype = module, source, adapter, mesh, dtype
        self.model = module.model  # the stock one, with any adapter's layers in it
        self.tower = module.tower  # None unless the run may have pictures
        self.sharded = any(map(is_sharded, module.parameters()))
        self.routers = Routers(source.family.body(self.model))
        # The engine takes the module's place here once it has wrapped it.
        self.forward: Callable[..., Tensor] = module
        # ZeRO-3's hooks would cut gathered weights up again after each layer. This copy has the same tensors, and is
        # made before the hooks are.
        shared = (*module.parameters(), *module.buffers(), self.tower and self.tower.processor)
        self._unhooked = copy.deepcopy(module, {id(one): one for one in shared}) if self.sharded else module
        self.last_mixer: PackMixer | None = None  # of the last pack that has run, and so knows what the layers ask for
        self.starting = False  # whether passes run as the reference, with a new adapter switched off
        self.kernel = DEFAULT_KERNEL  # the attention kernel, by its name in sp.kernel; the trainer sets it

    def remember_pictures(self, remembered: Remembered | None) -> None:
        """Has a tower that is not trained keep its features there, and look them up."""
        for tower in filter(None, (self.tower, self._unhooked.tower)):
            tower.remembered = remembered

    def shard(self, pack: Pack, variant: Variant, mesh: Mesh) -> Shard:
        """This rank's share of a pack, ready to run. It is work for the host, and nothing crosses ranks."""
        masks = self.grammars.masks if pack.constrained else None
        if self.tower is None:
            return Shard.of(pack, variant, mesh, masks)
        shard = Shard.of(self.tower.annotated(pack), variant, mesh, masks)
        self.tower.decode_ahead(shard.pictures)
        return shard

    def probe(self, ids: Tensor, forest: Forest | None = None, read: Tensor | None = None, **others: Any) -> Shard:
        """Made-up tokens, whole on this rank: by default one sequence, with no targets. `others` are as in `Pack`."""
        forest, read = forest or Forest((Segment(0, len(ids)),)), ids[:0] if read is None else read
        pack = Pack(ids, forest.positions(torch.arange(len(ids))), forest, read, read, **others)
        return self.shard(pack, Variant(kernel=self.kernel), Mesh(self.mesh.device))

    def read(self, shard: Shard, read_out: ReadOut) -> Tensor:
        """Runs a shard, and gives the whole pack's read-outs: a row for each target, in the head's columns."""
        read_out = replace(read_out, allowed=shard.allowed)
        return shard.gather(self._run(shard, shard.predictors, shard.labels, read_out, self.starting))

    def read_with_routers(self, shard: Shard, read_out: ReadOut, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """As `read`, and the routers' sums over this rank's tokens, each of which counts `repeats` times."""
        read_out = replace(read_out, allowed=shard.allowed)
        own, sums = self._run(shard, shard.predictors, shard.labels, read_out, self.starting, repeats)
        return shard.gather(own), sums

    def router_sums(self, shard: Shard, repeats: Tensor) -> Tensor:
        """The routers' sums alone, without gradient."""
        with self.frozen():
            nothing = shard.predictors[:0]
            return self._run(shard, nothing, nothing, ReadOut(), False, repeats)[1]

    def deferred_logits(self, shard: Shard) -> DeferredLogits:
        """Runs a shard without gradient, and gives what this rank's logits follow from. Nothing crosses ranks."""
        with self.frozen():
            hidden, weight, bias = self._run(shard, shard.predictors, None, ReadOut(deferred=True), own=True)
        return DeferredLogits(hidden, weight, bias, self.module.head.logits)

    def _run(self, shard: Shard, *arguments: Any, own: bool = False) -> Any:
        """With `own` the routers choose for themselves, as a reference's do: the recorded choices are the policy's."""
        inputs = dict(shard.inputs)
        routing = inputs.pop(ROUTING, None)
        with self.routers.forcing(None if own or self.starting else routing):
            given = shard.ids, shard.positions, shard.mixer, *arguments
            return self.forward(*given, inputs=inputs, features=shard.pictures)

    @contextmanager
    def frozen(self, starting: bool = False) -> Iterator[None]:
        """Inside, the model has no gradient and no dropout; and with `starting`, no adapter that is new."""
        was_training = self.module.training
        self.module.eval()
        self.starting = starting
        try:
            with torch.no_grad(), self.adapter.as_started() if starting and self.adapter else nullcontext():
                yield
        finally:
            self.starting = False
            self.module.train(was_training)

    @contextmanager
    def decoding(self, gather: bool = True) -> Iterator[Decode]:
        """Gives a function for generation, which each rank may call as often as it likes.

        Sharded weights are gathered for the whole time; without `gather`, they are fetched layer by layer in each call.
        """
        with self.frozen():
            if gather or not self.sharded:
                with gathered(self.module.parameters()), packed_weights(self._unhooked.model, self._unhooked.head):
                    yield self._unhooked.eval()
                return

            def in_step(*arguments: Any) -> Tensor:
                self.mesh.world.gather_objects(True)
                return self.forward(*arguments)

            yield in_step
            idle = self.probe(torch.zeros(1, dtype=torch.long))
            while any(self.mesh.world.gather_objects(False)):
                self.forward(idle.ids, idle.positions, idle.mixer, idle.predictors)

    def weights(self, only: Container[str] | None = None) -> Iterator[dict[str, Tensor]]:
        """Copies of the weights under the stock model's names, a layer at a time, with any adapter merged in.

        A tied weight comes once, under its first name. `only` names those that are wanted.
        """
        if self.adapter is not None:
            self.adapter.check_mergeable()
        distinct: dict[int, tuple[str, torch.nn.Parameter, list[Any]]] = {}
        for entry in stock_parameters(self.model):
            distinct.setdefault(id(entry[1]), entry)
        wanted = (entry for entry in distinct.values() if only is None or entry[0] in only)
        for _, group in itertools.groupby(wanted, key=lambda entry: _layer_of(entry[0])):
            entries = list(group)
            adapters = (parameter for *_, layers in entries for layer in layers for parameter in layer.parameters())
            with gathered([*(parameter for _, parameter, _ in entries), *adapters]):
                bucket = {name: merged_value(parameter, layers, self.dtype) for name, parameter, layers in entries}
            yield bucket


def _layer_of(name: str) -> str:
    """Everything up to the first number in a name, or the name of its module."""
    found = re.match(r".*?\.\d+\.", name)
    return found.group() if found else name.rpartition(".")[0]
