"""The activations of a tiny model of each mechanism, by a sequence's length. It counts the bytes of tensors.

python -m benchmarks.families
"""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.activations import peak_of_first_row
from benchmarks.trial import table
from framework.testing import Ranks, tiny_model

LENGTHS = 4000, 10_000, 20_000, 40_000
_NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": max(LENGTHS)}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_budget": 512, "hc_count": 2, "hc_lowrank": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
MECHANISMS: dict[str, tuple[str, dict[str, Any]]] = {
    "Mamba-2": ("bamba", {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "attn_layer_indices": [1]}),
    "Delta rule": ("olmo_hybrid", _DELTA | {"layer_types": ["linear_attention", "full_attention"]}),
    "Convolution": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "Selection": (
        "qwen4_text",
        _DELTA | _INDEXER | {"layer_types": ["linear_attention", "indexed_attention"], "rope_parameters": _ROPE},
    ),
    "Chunks": ("llama4_text", {"attention_chunk_size": 1024, "num_local_experts": 2, "intermediate_size_mlp": 48}),
}


def peaks(ranks: Ranks, model_type: str, settings: dict[str, Any]) -> Iterator[int]:
    """The bytes for one sequence of each length, which is all trained."""
    with tempfile.TemporaryDirectory() as name:
        model = tiny_model(Path(name, "model"), model_type, **_NARROW | settings)
        for tokens in LENGTHS:
            ids = random.Random(0).choices(range(4, 44), k=tokens)
            (rows := Path(name, f"{tokens}.jsonl")).write_text(
                json.dumps({"prompt_ids": ids[:1], "completion_ids": ids[1:]})
            )
            yield max(
                ranks.run(
                    peak_of_first_row,
                    ["algo=sft", f"model.path={model}", f"data.path={rows}", "model.mlp_chunk_tokens=0"],
                )
            )


def main() -> None:
    with Ranks(1, timeout_seconds=1800) as ranks:
        lines = [
            (f"{name} (`{family[0]}`)", *(f"{peak / 2**20:.1f}" for peak in peaks(ranks, *family)))
            for name, family in MECHANISMS.items()
        ]
    print(table(("MiB, by tokens", *(f"{tokens:,}" for tokens in LENGTHS)), lines))


if __name__ == "__main__":
    main()
