"""What `model.keep_attention`, `sp=adaptive` and `model.mlp_chunk_tokens` save."""

import random
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import ours
from benchmarks.activations import LiveBytes
from benchmarks.alternation import alternate, longrein
from benchmarks.scaling import narrow
from benchmarks.trial import Row, Setup, Work, in_new_process, spread, table
from framework.model import attention
from framework.model.activations import chunk_mlps, recompute_layers
from framework.parallel.forest import Forest, Segment
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Pack, Shard, Variant
from framework.testing import Ranks, tiny_model, train

_LONG, _TRAINED = 12_000, 64
_WINDOW = 512


def report(setup: Setup) -> Iterator[str]:
    lines = [*_traffic(), _layer_peak(), *_speeds(setup)]
    yield table(("Ratio", "Measured"), lines)


def _rows(lengths: Sequence[int], ids: range = range(4, 44)) -> list[Row]:
    draw = random.Random(0)
    return [
        {"prompt_ids": draw.choices(ids, k=length - _TRAINED), "completion_ids": draw.choices(ids, k=_TRAINED)}
        for length in lengths
    ]


def _traffic() -> Iterator[tuple[str, str]]:
    draw = random.Random(0)
    short = [draw.randint(100, 900) for _ in range(64)]
    cases = {
        "85% of tokens in short rows": ([sum(short) * 15 // 85, *short], None),
        f"one row of {_LONG:,} tokens, under a window of {_WINDOW}": ([_LONG], _WINDOW),
    }
    with tempfile.TemporaryDirectory() as name, Ranks(4, timeout_seconds=1800) as ranks:
        for number, (title, (lengths, window)) in enumerate(cases.items()):
            folder = Path(name, str(number))
            model = tiny_model(folder / "model", "mistral", sliding_window=window, max_position_embeddings=_LONG)
            own = "algo=sft", "train.steps=1", f"train.batch_size={len(lengths)}", "train.micro_tokens=null"
            zigzag, adaptive = (
                train(ranks, model, _rows(lengths), folder / sp, *own, f"sp={sp}").metrics[0]["sp_bytes_sent"]
                for sp in ("zigzag", "adaptive")
            )
            yield f"Bytes sent by adaptive over zigzag at degree 4: {title}", f"{adaptive / zigzag:.3f}"


def _layer_peak() -> tuple[str, str]:
    """One checkpointed layer in bfloat16, with a sixteenth of Llama 8B's widths and of 131,072 tokens."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}
    config, tokens, peaks = AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=8, **sizes), 8192, []
    ids, nothing = torch.zeros(tokens, dtype=torch.long), torch.zeros(0, dtype=torch.long)
    pack = Pack(ids, torch.arange(tokens), Forest((Segment(0, tokens),)), nothing, nothing)
    shard = Shard.of(pack, Variant(), Mesh(torch.device("cpu")))
    for chunk in (0, tokens // 16):
        body = AutoModelForCausalLM.from_config(config, attn_implementation=attention.register()).model.bfloat16()
        if chunk:
            chunk_mlps(body, chunk)
        recompute_layers(body, offload=False)
        hidden = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        rotary, upstream = body.rotary_emb(hidden, shard.positions), torch.randn_like(hidden)
        with LiveBytes({weight.shape for weight in body.parameters()}) as counter:
            body.layers[0](hidden, position_embeddings=rotary, mixer=shard.mixer).backward(upstream)
        peaks.append(counter.peak)
    return "One layer's peak activations, in 16 chunks over in none", f"{peaks[1] / peaks[0]:.3f}"


def _speeds(setup: Setup) -> Iterator[tuple[str, str]]:
    ids = range(1000, 20_000)
    long = Work("sft", [_rows([256], ids), *[_rows([_LONG], ids)] * setup.steps])
    lengths = [random.Random(n).randint(100, 900) for n in range(16)]
    short = Work("sft", [_rows(lengths, ids)] * (1 + setup.steps))
    with narrow(setup) as small:
        sides = {
            flag: longrein(sys.executable, small, long, f"model.keep_attention={flag}") for flag in ("true", "false")
        }
        taken = alternate(sides, setup.steps)
        gains = [slow.seconds / fast.seconds for fast, slow in zip(taken["true"], taken["false"], strict=True)]
        yield f"Speed on a row of {_LONG:,} tokens, keeping attention over not", spread(gains, 2)
        seconds: dict[str, list[float]] = {"none": [], "adaptive": []}
        for name in (*seconds, *reversed(seconds)):
            seconds[name] += in_new_process(ours.train, small, short, f"sp={name}", "launcher.nproc=2").seconds
    ratio = statistics.median(seconds["adaptive"]) / statistics.median(seconds["none"])
    yield "An adaptive step over a data-parallel one, on short rows and 2 ranks", f"{ratio:.2f}"
