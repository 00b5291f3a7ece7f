"""The LM head, on target positions only and a chunk at a time, so that [tokens, vocabulary] logits never exist.

Of each chunk's logits it keeps a few numbers for each target: `COLUMNS`. A teacher's logits are made beside them, chunk
by chunk, from the teacher's hidden states.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import UserError
from framework.model import compiled
from framework.model.zero3 import is_sharded
from framework.parallel.kernels.plain import float32_product
from framework.parallel.shard import Allowed

# The columns of a head's result, under the names that a loss reads them by. The last two come only with a teacher.
COLUMNS = ("logp", "is_greedy", "entropy", "teacher_logp", "divergence")
LOGP, IS_GREEDY, ENTROPY, TEACHER_LOGP, DIVERGENCE = range(len(COLUMNS))
SCORE = 0  # a classifier's only one


@dataclass(frozen=True)
class HeadSettings:
    """How a family turns the head's product into logits, and for how many targets at a time."""

    scale: float
    softcap: float | None
    chunk: int
    fused: bool = False

    def run(self, function: compiled.Function, *chunk: Tensor) -> tuple[Tensor, ...]:
        return compiled.without_gradient(function, *chunk) if self.fused else function(*chunk)


@dataclass(frozen=True)
class DeferredLogits:
    """A frozen model's logits at a rank's targets, held as the factors from which any chunk of them follows."""

    hidden: Tensor  # [targets, hidden]
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None
    how: HeadSettings

    def logp(self, rows: slice, read_out: "ReadOut", vocabulary: int) -> Tensor:
        """Some targets' log-probs over the first `vocabulary` tokens. Any further rows of the head only pad it."""
        bias = None if self.bias is None else self.bias[:vocabulary]
        return _logits([self.hidden, self.weight[:vocabulary]], bias, rows, self.how, read_out).log_softmax(1)


@dataclass(frozen=True)
class ReadOut:
    """What a pass wants from the head: log-probs at this temperature, and perhaps more."""

    temperature: float = 1.0
    entropy: bool = False
    teacher: DeferredLogits | None = None
    divergence: float | None = None  # the beta of the divergence from that teacher
    deferred: bool = False  # nothing but the factors of the logits, which is what a teacher gives
    allowed: Allowed | None = None  # the only tokens that the policy's and the teacher's softmax is over


class Head(nn.Module):
    """Our LM head, which shares the parameters of the model's own.

    It is entered once for each pack, however many chunks there are on this rank, so under ZeRO-3 all ranks gather it
    equally often.
    """

    def __init__(self, stock: Any, adapter: str | None, logits: HeadSettings) -> None:
        super().__init__()
        self.logits = logits
        self.down = self.up = None
        inner = dict(stock.named_children())
        if "token_adapter" in inner:
            raise UserError("an adapter's trainable_token_indices cannot be trained in the LM head; use peft=none")
        if "original_module" in inner:
            stock = stock.modules_to_save[adapter] if adapter else stock.original_module
        elif "base_layer" in inner:
            if stock.lora_variant or any(stock.lora_bias.values()):
                raise UserError("only plain LoRA can adapt the LM head; take it out of the adapter's target_modules")
            if adapter:
                self.down, self.up = stock.lora_A[adapter].weight, stock.lora_B[adapter].weight
                self.scaling, self.dropout = stock.scaling[adapter], getattr(stock.lora_dropout[adapter], "p", 0.0)
            stock = stock.base_layer
        if type(stock) is not nn.Linear:
            raise UserError(f"the LM head is a {type(stock).__name__}, not a plain linear layer; use another model")
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, hidden: Tensor, labels: Tensor | None, read_out: ReadOut) -> Any:
        """Each target's `COLUMNS`, in float32. With no labels, the logits."""
        factors = [hidden, self.weight]
        if self.down is not None and self.up is not None:
            low = nn.functional.linear(nn.functional.dropout(hidden, self.dropout, self.training), self.down)
            factors += [low * self.scaling, self.up]
        if read_out.deferred:  # ZeRO-3 takes the whole weights away once this call ends
            weight, bias = (p if p is None or not is_sharded(p) else p.clone() for p in (self.weight, self.bias))
            if self.up is not None:  # a sum of two products is one product of the joined factors
                hidden, weight = torch.cat(factors[::2], 1), torch.cat(factors[1::2], 1)
            return hidden, *(None if p is None else p.data for p in (weight, bias))
        if labels is None:
            return _finished(self.product(hidden), factors, self.bias, slice(None), self.logits, read_out.temperature)
        return _Chunked.apply(labels, self.logits, read_out, self.bias, *factors)

    def product(self, hidden: Tensor) -> Tensor:
        """`hidden @ weight.T` in float32, for whole logits. `packed_weights` puts a faster one in its place."""
        return float32_product(hidden, self.weight)


class ScoreHead(Head):
    """A classifier's head of one output."""

    def forward(self, hidden: Tensor, labels: Tensor | None, read_out: ReadOut) -> Tensor:
        """Each target's score: [targets, 1], in float32."""
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(hidden.float(), self.weight.float(), bias)


def _logits(factors: Sequence[Tensor], bias: Tensor | None, rows: slice, how: HeadSettings, wanted: ReadOut) -> Tensor:
    """The logits of some rows, from the sum of input @ weight.T over the pairs in `factors`: the head's and LoRA's."""
    logits = _finished(float32_product(factors[0][rows], factors[1]), factors, bias, rows, how, wanted.temperature)
    return logits if wanted.allowed is None else wanted.allowed.restrict(logits, rows)


def _finished(
    logits: Tensor, factors: Sequence[Tensor], bias: Tensor | None, rows: slice, how: HeadSettings, temperature: float
) -> Tensor:
    """Turns the product of the first pair of `factors` into the logits, in place."""
    if len(factors) > 2:
        logits.addmm_(factors[2][rows].float(), factors[3].T.float())
    if bias is not None:
        logits += bias
    if how.softcap is not None:
        return logits.mul_(how.scale / how.softcap).tanh_().mul_(how.softcap / temperature)
    return logits if how.scale == temperature else logits.mul_(how.scale / temperature)


def _chunks(targets: int, size: int) -> Iterator[slice]:
    """Slices of at most `size` targets. The last is a full one, because backward reuses its logits."""
    return (slice(max(end - size, 0), end) for end in reversed(range(targets, 0, -size)))


class _Chunked(torch.autograd.Function):
    """The head, a chunk at a time. Backward computes each chunk's logits again, and sums gradients in float32."""

    @staticmethod
    def forward(
        ctx: Any, labels: Tensor, how: HeadSettings, read_out: ReadOut, bias: Tensor | None, *factors: Tensor
    ) -> Tensor:
        columns = ENTROPY + 1 if read_out.teacher is None else len(COLUMNS)
        result = labels.new_zeros(len(labels), columns, dtype=torch.float32)
        normalizer = result.new_empty(len(labels), 1)
        summary = partial(_summary, (read_out.entropy, read_out.divergence))
        ctx.last = None
        for rows in _chunks(len(labels), how.chunk):
            ctx.last = None  # so that only one chunk exists at a time
            ctx.last = _logits(factors, bias, rows, how, read_out)
            theirs = _teachers(read_out, rows, ctx.last)
            result[rows], normalizer[rows] = how.run(summary, ctx.last, labels[rows, None], *theirs)
        ctx.save_for_backward(labels, normalizer, result[:, ENTROPY, None].clone(), bias, *factors)
        ctx.how, ctx.read_out = how, read_out
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        labels, normalizer, entropy, bias, *factors = ctx.saved_tensors
        how, read_out = ctx.how, ctx.read_out
        ctx.read_out = None  # which frees a teacher's head before the layers' turn
        d_bias, *d_factors = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((bias, *factors), ctx.needs_input_grad[3:], strict=True)
        )
        cap = None if how.softcap is None else how.softcap / read_out.temperature
        dtype = factors[0].dtype if d_bias is None else torch.float32
        gradient = partial(_logits_gradient, (read_out.entropy, read_out.divergence, cap, dtype))
        per_target = labels[:, None], normalizer, entropy, grad * (how.scale / read_out.temperature)
        for rows in reversed(list(_chunks(len(labels), how.chunk))):
            logits = _logits(factors, bias, rows, how, read_out) if ctx.last is None else ctx.last
            theirs = [] if read_out.divergence is None else _teachers(read_out, rows, logits)
            (d_logits,) = how.run(gradient, logits, *(part[rows] for part in per_target), *theirs)
            ctx.last = logits = theirs = None  # type: ignore[assignment]
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            _add_factor_gradients(d_logits.to(factors[0].dtype), rows, factors, d_factors)
            del d_logits

        pairs = zip((d_bias, *d_factors), (bias, *factors), strict=True)
        return None, None, None, *(None if total is None else total.to(tensor.dtype) for total, tensor in pairs)


def _teachers(read_out: ReadOut, rows: slice, logits: Tensor) -> list[Tensor]:
    """The teacher's log-probs beside a chunk of logits, if there is a teacher."""
    return [] if read_out.teacher is None else [read_out.teacher.logp(rows, read_out, logits.shape[1])]


def _summary(
    wanted: tuple[bool, float | None], logits: Tensor, labels: Tensor, theirs: Tensor | None = None
) -> tuple[Tensor, ...]:
    """A chunk's columns, and the log of its softmax's denominator: [targets, 1]. `wanted` is as in `ReadOut`."""
    with_entropy, beta = wanted
    top = logits.amax(1, keepdim=True)
    picked, weights = logits.gather(1, labels) - top, (logits - top).exp_()
    total = weights.sum(1, keepdim=True)
    zeros, log_total = torch.zeros_like(total), total.log()
    entropy = log_total - weights.mul_(logits - top).sum(1, keepdim=True) / total if with_entropy else zeros
    columns = [picked - log_total, (picked == 0).float(), entropy]
    del weights
    if theirs is not None:
        apart = zeros if beta is None else divergence((logits - top).sub_(log_total), theirs, beta)[:, None]
        columns += [theirs.gather(1, labels), apart]
    return torch.cat(columns, 1), top + log_total


def _logits_gradient(
    how: tuple[bool, float | None, float | None, torch.dtype],
    logits: Tensor,  # [targets, vocabulary], which are overwritten
    labels: Tensor,  # [targets, 1], as are the next two
    normalizer: Tensor,
    entropy: Tensor,
    grad: Tensor,  # [targets, columns]
    theirs: Tensor | None = None,
) -> tuple[Tensor]:
    """The gradient of a chunk's columns in its logits, taken back through any soft cap."""
    with_entropy, beta, cap, dtype = how
    slope = None if cap is None else (logits / cap).square_().neg_().add_(1)
    logp, pull = logits.sub_(normalizer), grad[:, LOGP, None]
    push = (logp + entropy).mul_(-grad[:, ENTROPY, None]).sub_(pull) if with_entropy else -pull
    taught = None if theirs is None or beta is None else _divergence_slope(logp, theirs, beta)
    d_logits = logp.exp_().mul_(push)
    if torch.compiler.is_compiling():  # where a scatter would be a further kernel, on a float32 copy
        d_logits += torch.where(torch.arange(logits.shape[1], device=logits.device) == labels, pull, 0)
    else:
        d_logits.scatter_add_(1, labels, pull)
    if taught is not None:
        d_logits.addcmul_(taught, grad[:, DIVERGENCE, None])
    return ((d_logits if slope is None else d_logits.mul_(slope)).to(dtype),)


def _add_factor_gradients(
    d_logits: Tensor, rows: slice, factors: Sequence[Tensor], totals: Sequence[Tensor | None]
) -> None:
    for inputs, weight, d_inputs, d_weight in zip(factors[::2], factors[1::2], totals[::2], totals[1::2], strict=True):
        if d_inputs is not None:
            d_inputs[rows] = d_logits @ weight
        if d_weight is not None and d_logits.dtype == torch.float32:
            d_weight.addmm_(d_logits.T, inputs[rows])
        elif d_weight is not None and d_weight.device.type != "cpu":  # CUDA sums into float32 inside the product
            torch.addmm(d_weight, d_logits.T, inputs[rows], out_dtype=torch.float32, out=d_weight)
        elif d_weight is not None:
            d_weight += d_logits.T @ inputs[rows]


def divergence(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The generalised Jensen-Shannon divergence between log-probs of [targets, vocabulary]: [targets].

    With mix = beta teacher + (1 - beta) policy, it is beta KL(teacher || mix) + (1 - beta) KL(policy || mix). That is 0
    at both ends, so there 0 stands for KL(teacher || policy), and 1 for KL(policy || teacher), as in TRL.
    """
    if beta == 0:
        return _kl(teacher, policy)
    if beta == 1:
        return _kl(policy, teacher)
    mix = _mix(policy, teacher, beta)
    return beta * _kl(teacher, mix) + (1 - beta) * _kl(policy, mix)


def _divergence_slope(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The gradient of `divergence` in the policy's logits: [targets, vocabulary]."""
    probability = policy.exp()
    if beta == 0:
        return probability.sub_(teacher.exp())
    # What the mix's own movement adds is the same for every token, so the softmax takes it away.
    weighted = (policy - (teacher if beta == 1 else _mix(policy, teacher, beta))).mul_(probability)
    slope = weighted.addcmul_(probability, weighted.sum(1, keepdim=True), value=-1)
    return slope if beta == 1 else slope.mul_(1 - beta)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _mix(policy: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(policy + math.log1p(-beta), teacher + math.log(beta))
