"""Attention over a forest with one whole mask, in float64."""

import itertools
import random

import torch

from framework.parallel.forest import ROOT, Forest, Segment


def forest_of(*shape):
    """From (length, parent) pairs."""
    segments, end = [], 0
    for length, parent in shape:
        segments.append(Segment(end, end := end + length, parent))
    return Forest(tuple(segments))


def random_forest(seed, segments=6, longest=23):
    draw = random.Random(seed)
    return forest_of(*((draw.randint(1, longest), draw.randint(ROOT, index - 1)) for index in range(segments)))


def depth_first(forest):
    """The same trees in depth-first order with the largest child first, as `collator=tree` lays them out."""
    sizes = [end - start for start, end, _ in forest.segments]
    below, children = list(sizes), {}
    for index, (_, _, parent) in reversed(list(enumerate(forest.segments))):
        children.setdefault(parent, []).append(index)
        if parent != ROOT:
            below[parent] += below[index]
    shape, waiting = [], [(root, ROOT) for root in children[ROOT]]
    while waiting:
        index, parent = waiting.pop()
        waiting += [(child, len(shape)) for child in sorted(children.get(index, []), key=below.__getitem__)]
        shape.append((sizes[index], parent))
    return forest_of(*shape)


def deep_forest(seed, segments=30, longest=6):
    """Mostly trunk and twigs, in no helpful order."""
    draw = random.Random(seed)
    back = (draw.choice([1, 1, 2, 2, 2, 3, draw.randint(1, segments)]) for _ in range(segments))
    return forest_of(*((draw.randint(1, longest), max(index - step, ROOT)) for index, step in enumerate(back)))


def conversations(turns, prompt, reply, between, count=1, seed=0):
    """Conversations that share a prompt, under a template that rewrites each reply once it is history.

    `reply` and `between` are ranges of lengths: of a reply as it is trained, and of all that history gains in a turn.
    """
    draw, shape = random.Random(seed), [(prompt, ROOT)]
    for _ in range(count):
        trunk = 0
        for _ in range(turns):
            shape += [(draw.randint(*between), trunk), (draw.randint(*reply), len(shape))]
            trunk = len(shape) - 2
    return depth_first(forest_of(*shape))


def with_pictures(forest, seed=0):
    """With runs that are seen both ways. They may touch, fill a segment, or be one token."""
    draw, runs = random.Random(seed), []
    for start, end, _ in forest.segments:
        cuts = sorted({start, end, *(draw.randint(start, end) for _ in range(draw.randint(0, 3)))})
        runs += [run for run in itertools.pairwise(cuts) if draw.random() < 0.6]
    return Forest(forest.segments, tuple(draw.sample(runs, len(runs))))


def visible(forest, window=None, chunk=None, both_ways=False):
    """[queries, keys], by walking each token's path."""
    mask = torch.zeros(forest.size, forest.size, dtype=torch.bool)
    paths = []
    for start, end, parent in forest.segments:
        path = [] if parent == ROOT else list(paths[parent])
        for token in range(start, end):
            path.append(token)
            seen = (len(path) - 1) % chunk + 1 if chunk else window or len(path)
            mask[token, path[-seen:]] = True
        paths.append(path)
    for start, end in forest.both_ways * both_ways:
        # As transformers has it for Gemma: the window AND (causal OR in one picture).
        tokens = torch.arange(start, end)
        mask[start:end, start:end] = tokens > tokens[:, None] - (window or forest.size)
    return mask


def inputs(forest, heads=4, kv_heads=2, size=8, value_size=None, dtype=torch.float32, seed=0):
    """q, k, v, sinks, and the output's gradient."""
    generator, n = torch.Generator().manual_seed(seed), forest.size
    value_size = value_size or size
    shapes = (n, heads, size), (n, kv_heads, size), (n, kv_heads, value_size), (heads,), (n, heads, value_size)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def attention(forest, tensors, scoring, with_sinks=False):
    """The output, and the gradients of q, k, v and any sinks."""
    q, k, v, sinks = leaves = [tensor.double().requires_grad_() for tensor in tensors[:4]]
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~visible(forest, *scoring.reach), -torch.inf)
    if with_sinks:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)
    return [out.detach(), *torch.autograd.grad(out, leaves[: 3 + with_sinks], tensors[4].double())]


def assert_near(actual, expected, tolerance):
    for name, ours, theirs in zip(("out", "dq", "dk", "dv", "dsinks"), actual, expected, strict=False):
        # A query that sees one key has a gradient of exactly zero, which gives no scale to measure by.
        error = (ours.double().cpu() - theirs).norm() / (theirs.norm() or expected[0].norm())
        assert error <= tolerance, f"{name} is off by {error:.2g}"
