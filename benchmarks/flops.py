"""The arithmetic that a step needs, and the rate at which the machine can do it."""

import time
from collections.abc import Sequence

from benchmarks.trial import Row, Setup, shared_tokens, sides


def matrix_rate(setup: Setup, size: int | None = None) -> float:
    """FLOP/s: the best of several products of large square matrices."""
    import torch

    size = size or (2048 if setup.device == "cpu" else 8192)
    a, b, product = torch.randn(3, size, size, device=setup.device, dtype=getattr(torch, setup.dtype))
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        torch.mm(a, b, out=product)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def of_dpo_step(model: str, rows: Sequence[Row]) -> tuple[float, float]:
    """For a dense model, with each prompt once: the useful FLOPs, and those that checkpointing adds.

    Useful are the policy's forward pass, a backward pass of twice that, and the reference's forward pass.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model).get_text_config()
    hidden, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    head_size = getattr(config, "head_dim", None) or hidden // heads
    lengths = [(len(row["prompt_ids"]), list(map(len, sides(row)))) for row in rows]
    pairs = sum(p * (p + 1) / 2 + sum(n * (p + (n + 1) / 2) for n in continuations) for p, continuations in lengths)

    mlp_product = 2 * hidden * config.intermediate_size * shared_tokens(rows)
    projections = 4 * hidden * (heads + config.num_key_value_heads) * head_size * shared_tokens(rows)
    body = layers * (3 * mlp_product + projections + 4 * pairs * heads * head_size)
    head = 2 * hidden * config.vocab_size * sum(sum(continuations) for _, continuations in lengths)
    # Recomputation keeps attention's result, and stops before a layer's last product.
    return 4 * (body + head), layers * (2 * mlp_product + projections)
