"""What both vLLM back ends give the engine and ask of it, and how they read its answers: samples, pictures, weights."""

import base64
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.errors import UserError
from framework.online.generation import Request, Sample, Sampling
from framework.plugin import in_background
from framework.plugin.generation import PICTURE, ROUTING, ModelRunner, Picture, changing_weights, checkpoint_weights

# vLLM's two kinds of log-probs. Raw ones ignore the temperature. Processed ones follow it, but are renormalised over
# the tokens that top_k, top_p and min_p keep.
RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
_BAN = -100.0  # added to a banned token's logit, after raw log-probs are taken; a server allows no less
# vLLM replaces gpt-oss's experts only if each comes alone, under these names. Their stacks it drops with no error.
_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}
# vLLM knows these towers only by their published names, and transformers 5 saves them without `vision_model`.
_NESTED_TOWERS, _UNNESTED = ("clip_vision_model", "siglip_vision_model"), re.compile(r"vision_tower\.(?!vision_model)")


def is_exact(dtype: str, quantization: str | None) -> bool:
    """Whether an engine computes in float32, with weights that are not quantized."""
    return dtype.endswith("float32") and not quantization


def masks_as_trainer(structured: Mapping[str, Any]) -> bool:
    """Whether an engine with this `structured_outputs_config` applies a grammar by llguidance, from the first token."""
    from_start = structured.get("enable_in_reasoning") or not structured.get("reasoning_parser")
    return structured.get("backend") == "guidance" and bool(from_start)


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
        "logit_bias": dict.fromkeys(sampling.banned_ids, _BAN) or None,
        # Its mask comes before either kind of log-probs is taken, so both are over the tokens that it allows.
        **({"structured_outputs": {"grammar": request.grammar}} if request.grammar else {}),
    }


def read_sample(
    policy: ModelRunner,
    ids: Sequence[int],
    logps: Sequence[float] | None,
    experts: np.ndarray | None,  # [tokens that were run, all layers, k], if `sampling.routing`
    request: Request,
    sampling: Sampling,
    end: int | None,
) -> Sample:
    """A sample from what vLLM gave. `end` is where a stop string ends it, if one does."""
    limit = _token_limit(request, sampling)
    finished = end is not None or (bool(ids) and ids[-1] in sampling.stop_ids)
    if not finished and len(ids) != limit:
        raise UserError(
            f"vLLM ended a sample after {len(ids)} of {limit} tokens without a stop token, so it applies a limit of "
            "its own; start a server with `--generation-config vllm`"
        )
    kept = np.array(ids[:end], np.int32)
    inputs = {ROUTING: _routing(policy, experts, len(request.prompt) + len(kept))} if sampling.routing else {}
    return Sample(kept, None if logps is None else np.array(logps[: len(kept)], np.float32), finished, inputs=inputs)


def _routing(policy: ModelRunner, experts: np.ndarray | None, tokens: int) -> np.ndarray:
    """The routing stream of a prompt with its sample, whose last token was never run."""
    routers = policy.routers
    if experts is None or len(experts) < tokens - 1 or experts.shape[2] != routers.k:
        shape = None if experts is None else experts.shape
        raise UserError(
            f"vLLM gave routing of shape {shape} for {tokens - 1} tokens of {routers.k} experts each; set "
            "algo.routing_replay=false"
        )
    stream = np.zeros((tokens, len(routers.layers), routers.k), routers.dtype)
    stream[:-1] = np.sort(experts[: tokens - 1, list(routers.layers)]).astype(routers.dtype) + 1
    return stream


def for_each_seed(samples: list[Sample], request: Request) -> list[Sample]:
    """A request's group, from the samples of its `distinct_seeds`."""
    return samples * (len(request.seeds) // len(samples))


def _token_limit(request: Request, sampling: Sampling) -> int:
    return min(sampling.max_new_tokens, request.max_new_tokens or sampling.max_new_tokens)


def folded(policy: ModelRunner, request: Request) -> tuple[list[int], list[Picture]]:
    """A request's prompt with one token for each picture, which vLLM expands itself; and those pictures in order."""
    ids, stream = request.prompt.tolist(), request.inputs.get(PICTURE)
    if stream is None or policy.tower is None:
        return ids, []
    processor = policy.tower.processor
    firsts = np.flatnonzero((stream[:, 0] > 0) & (stream[:, 1] == 0)).tolist()
    pictures = [request.pictures[key] for key in stream[firsts, 0].tolist()]
    # Backwards, so that the places of the earlier ones hold. It goes by text, since Gemma 3 frames a picture with line
    # breaks, which share their tokens with those beside them.
    for first, picture in reversed(list(zip(firsts, pictures, strict=True))):
        text, own, _ = processor.expansion(picture.size)
        start = first - own.index(processor.placeholder_id)
        found = processor.tokenizer.decode(ids[start : start + len(own)], clean_up_tokenization_spaces=False)
        short = found.replace(text, processor.token)
        ids[start : start + len(own)] = processor.tokenizer.encode(short, add_special_tokens=False)
    return ids, pictures


def check_expanded(request: Request, theirs: Sequence[int]) -> None:
    """Raises UserError unless vLLM has made the request's own prompt of the folded one."""
    ours = request.prompt.tolist()
    if list(theirs) != ours:
        place = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), "the end")
        raise UserError(
            f"vLLM turns a prompt with pictures into {len(theirs)} tokens, and the model's processor into {len(ours)}, "
            f"which differ at {place}; a server needs data.processor_kwargs as its `--mm-processor-kwargs`, and "
            "generation=local needs nothing"
        )


def engine_prompt(policy: ModelRunner, request: Request, renderer: Any) -> Any:
    """The input of an engine in this process. Its caches know a picture by its key."""
    ids, pictures = folded(policy, request)
    if not pictures:
        return {"type": "token", "prompt_token_ids": ids}
    prompt = {"prompt_token_ids": ids, "multi_modal_uuids": {"image": [str(picture.key) for picture in pictures]}}
    try:  # with no pixels first, or an episode would decode all of its pictures again at each turn
        images = [None if renderer.mm_processor_cache.is_cached_item(str(p.key)) else p.open() for p in pictures]
        (made,) = renderer.render_cmpl([prompt | {"multi_modal_data": {"image": images}}])
    except (AttributeError, ValueError):  # it has no cache, or knows the pictures by other names
        (made,) = renderer.render_cmpl([prompt | {"multi_modal_data": {"image": [p.open() for p in pictures]}}])
    check_expanded(request, made["prompt_token_ids"])
    return made


@lru_cache(maxsize=256)
def content_part(picture: Picture) -> dict[str, str]:
    """A picture for a server, without loss and as it is trained on, under its key."""
    picture.open().save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "url": url, "uuid": str(picture.key)}


def engine_weights(policy: ModelRunner, whole: bool) -> Iterator[dict[str, Tensor]]:
    """The policy's weights as vLLM reloads them, a layer at a time: the `whole` model, or what may change."""
    buckets = checkpoint_weights(policy, None if whole else changing_weights(policy))
    if policy.source.text_config.model_type == "gpt_oss":
        return map(_each_expert_alone, buckets)
    if getattr(getattr(policy.source.config, "vision_config", None), "model_type", None) in _NESTED_TOWERS:
        return ({_UNNESTED.sub(r"\g<0>vision_model.", name): own for name, own in some.items()} for some in buckets)
    return buckets


def _each_expert_alone(bucket: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, value in bucket.items():
        module, _, part = name.rpartition(".")
        if part in _GPT_OSS_EXPERTS:
            renamed |= {f"{module}.{number}.{_GPT_OSS_EXPERTS[part]}": own for number, own in enumerate(value)}
        else:
            renamed[name] = value
    return renamed


def in_thread_on(device: torch.device, work: Callable[[], Any]) -> Future[Any]:
    """Starts `work` in a thread that has the caller's device and stream. A new thread would start on device 0."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> Any:
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        return work()

    return in_background(run)


def quiet_vllm() -> None:
    """Turns off vLLM's usage statistics and its logs below errors. Call it before importing vLLM."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not os.environ.get("LONGREIN_VERBOSE"):
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        warnings.filterwarnings("ignore", module=r"vllm(\.|$)")
