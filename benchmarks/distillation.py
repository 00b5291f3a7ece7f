"""The activations of distillation, by a sequence's length and by the vocabulary. It counts the bytes of tensors.

python -m benchmarks.distillation
"""

import json
import tempfile
from pathlib import Path

from benchmarks.activations import peak_of_first_row
from benchmarks.trial import table
from framework.testing import Ranks, tiny_model

LENGTHS, VOCABULARIES, CHUNK = (4000, 10_000, 20_000, 40_000), (2048, 16_384), 256


def peak(ranks: Ranks, tokens: int, vocabulary: int, chunk: int) -> int:
    """The bytes for one sequence that is all trained, under a teacher that is wider than the student."""
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), {"vocab_size": vocabulary, "max_position_embeddings": tokens}
        student = tiny_model(folder / "student", "llama", 0, **sizes)
        teacher = tiny_model(folder / "teacher", "qwen2", 1, hidden_size=64, **sizes)
        (rows := folder / "rows.jsonl").write_text(
            json.dumps({"prompt_ids": [5], "completion_ids": [6] * (tokens - 1)})
        )
        paths = f"model.path={student}", f"teacher.path={teacher}", f"data.path={rows}"
        settings = (
            "algo=distill_offline",
            "algo.beta=0.5",
            f"model.head_chunk_tokens={chunk}",
            "model.startup_check=false",
        )
        return max(ranks.run(peak_of_first_row, [*settings, *paths]))


def main() -> None:
    with Ranks(1, timeout_seconds=1800) as ranks:
        lines = [
            (f"{tokens:,}", *(f"{peak(ranks, tokens, vocabulary, CHUNK) / 2**20:.1f}" for vocabulary in VOCABULARIES))
            for tokens in LENGTHS
        ]
    print(table(("Tokens", *(f"MiB at a vocabulary of {size:,}" for size in VOCABULARIES)), lines))


if __name__ == "__main__":
    main()
