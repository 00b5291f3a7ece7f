"""What both vLLM back ends ask of the engine, and how they read its answers."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.errors import UserError
from framework.online.generation import Request, Sample, Sampling
from framework.plugin import Config
from framework.plugin.generation import model_type

# vLLM's two kinds of log-probs. Raw ones ignore the temperature. Processed ones follow it, but are renormalised over
# the tokens that top_k, top_p and min_p keep.
RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
# During a reload vLLM's parameters are on the meta device, and only what goes through their `weight_loader` arrives.
# For these parts the family's loader copies straight into the parameter, and no error is raised.
_NEVER_RELOADED = {"gpt_oss": "experts and attention sinks"}


def is_exact(dtype: str, quantization: str | None) -> bool:
    """Whether an engine computes in float32, with weights that are not quantized."""
    return dtype.endswith("float32") and not quantization


def has_right_logps(mode: str, sampling: Sampling) -> bool:
    """Whether log-probs of this kind are over the whole vocabulary, at the sampling temperature."""
    if sampling.temperature == 0:
        return True
    if mode == RAW:
        return sampling.temperature == 1
    return sampling.top_p == 1 and not sampling.top_k and not sampling.min_p


def distinct_seeds(request: Request, sampling: Sampling) -> tuple[int, ...]:
    """The seeds that need a sample of their own. Greedy samples are all the same."""
    return request.seeds if sampling.temperature else request.seeds[:1]


def sampling_arguments(request: Request, sampling: Sampling) -> dict[str, Any]:
    """vLLM's sampling parameters for a request, but for its seeds and stop strings."""
    return {
        "max_tokens": _token_limit(request, sampling),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "logprobs": 0,
        "ignore_eos": True,  # our stop tokens are the only ones
        "stop_token_ids": list(sampling.stop_ids),
        # A server would take whatever is left out from the model's generation_config.json.
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }


def read_sample(
    ids: Sequence[int], logps: Sequence[float] | None, request: Request, sampling: Sampling, end: int | None
) -> Sample:
    """A sample from the token ids and log-probs that vLLM gave. `end` is where a stop string ends it, if one does."""
    limit = _token_limit(request, sampling)
    finished = end is not None or (bool(ids) and ids[-1] in sampling.stop_ids)
    if not finished and len(ids) != limit:
        raise UserError(
            f"vLLM ended a sample after {len(ids)} of {limit} tokens without a stop token, so it applies a limit of "
            "its own; start a server with `--generation-config vllm`"
        )
    kept = np.array(ids[:end], np.int32)
    return Sample(kept, None if logps is None else np.array(logps[: len(kept)], np.float32), finished)


def for_each_seed(samples: list[Sample], request: Request) -> list[Sample]:
    """A request's group, from the samples of its `distinct_seeds`."""
    return samples * (len(request.seeds) // len(samples))


def _token_limit(request: Request, sampling: Sampling) -> int:
    return min(sampling.max_new_tokens, request.max_new_tokens or sampling.max_new_tokens)


def check_reloadable(config: Config, remedy: str) -> None:
    """Raises UserError if an update would leave some of the engine's weights as they were."""
    family = model_type(config)
    if family in _NEVER_RELOADED:
        raise UserError(
            f"generation={config.generation.name}: vLLM cannot replace the {_NEVER_RELOADED[family]} of `{family}`, "
            f"so it would not run the policy; {remedy}"
        )


def quiet_vllm() -> None:
    """Turns off vLLM's usage statistics and its logs below errors. Call it before importing vLLM."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not os.environ.get("LONGREIN_VERBOSE"):
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        warnings.filterwarnings("ignore", module=r"vllm(\.|$)")
