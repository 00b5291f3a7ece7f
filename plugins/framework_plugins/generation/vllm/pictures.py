"""Prompts with pictures, for both vLLM back ends.

Our prompts have each picture's placeholders in full. vLLM wants one token for a picture, and expands that itself. So
each is folded back into its token, and what vLLM makes of the result must be our prompt again.
"""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from framework.errors import UserError
from framework.online.generation import Request
from framework.plugin.generation import PICTURE, ModelRunner, Picture


def folded(policy: ModelRunner, request: Request) -> tuple[list[int], list[Picture]]:
    """A request's prompt with one token for each picture, and those pictures in order."""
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
