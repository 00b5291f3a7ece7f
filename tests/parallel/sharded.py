"""Runs one attention call of an exchange on real ranks, and puts the ranks' results together again."""

from datetime import timedelta

import torch

from framework.parallel.kernels.base import Qkv
from framework.parallel.mesh import Mesh


def on_rank(variant, ulysses_degree, cases):
    """For each (forest, tensors, scoring, with_sinks): this rank's tokens, and its part of the results."""
    count = torch.distributed.get_world_size()
    mesh = Mesh.build(torch.device("cpu"), count, ulysses_degree, timedelta(seconds=120))
    results = []
    for forest, (q, k, v, sinks, grad), scoring, with_sinks in cases:
        layout = variant.layout(forest, mesh)
        own = layout.tokens[mesh.rank]
        held = own if len(own) else torch.zeros(1, dtype=torch.long)
        leaves = [part[held].requires_grad_() for part in (q, k, v)] + [sinks.clone().requires_grad_()] * with_sinks
        out = variant.exchange(forest, layout, mesh).attend(Qkv(*leaves[:3]), scoring, *leaves[3:])
        grads = torch.autograd.grad(out, leaves, grad[held] * bool(len(own)))
        parts = [part.detach()[: len(own)] for part in (out, *grads[:3])]
        results.append((own.tolist(), [part.float().numpy() for part in (*parts, *grads[3:])]))
    mesh.close()
    return results


def assembled(by_rank):
    for pieces in zip(*by_rank, strict=True):
        order = torch.tensor([token for own, _ in pieces for token in own]).argsort()
        columns = [[torch.from_numpy(part) for part in parts] for parts in zip(*(p for _, p in pieces), strict=True)]
        yield [torch.cat(parts)[order] for parts in columns[:4]] + [sum(parts) for parts in columns[4:]]
