"""A tiny model that sees and calls tools, with tools, agents and rewards that handle pictures."""

import base64
import io
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from framework.online.generation import Sample
from tests.data.stand_ins import stand_in
from tests.data.vocabularies import template, user
from tests.episodes.wandering import InRounds
from tests.vision_models import tiny_picture, tiny_vision_model

HERE = Path(__file__)


def seeing_model(folder):
    """It has Qwen3-VL's own template, and a token for each byte."""
    tokenizer = stand_in("qwen3_vl", folder).tokenizer
    tokenizer.pad_token = "<|endoftext|>"
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    with mock.patch.multiple("tests.vision_models", tiny_tokenizer=lambda: tokenizer, _TEMPLATE=template("qwen3_vl")):
        return tiny_vision_model(folder, "qwen3_vl", max_position_embeddings=4096, **ids)


def image(seed):
    return Image.open(io.BytesIO(tiny_picture(seed)))


def encoded(seed):
    return base64.b64encode(tiny_picture(seed)).decode()


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def look(n: int):
    """Looks.

    Args:
        n: Where
    """
    broken = {"type": "image", "image": tiny_picture(0)[:60]}
    return broken if n < 0 else ["Here", image(n)] if n % 2 else image(n)


async def compare(row, llm, path: str):
    """Asks over HTTP about a picture of the episode's own. All have one size, and the same words around them."""
    import openai

    async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:

        async def ask(url):
            messages = [*row["prompt"], user([at(url)])]
            return await client.chat.completions.create(model="policy", messages=messages)

        for url in (path, f"{llm.base_url}/models"):
            try:
                await ask(url)
            except openai.BadRequestError as error:
                llm.count("paths" if "is a path" in str(error) else "urls" if "is remote" in str(error) else "others")
        await ask(f"data:image/png;base64,{encoded(100 + llm.seed % 2)}")
    return llm.seed % 2


async def reworded(row, llm):
    await llm.generate([5, 6, *row["prompt_ids"]])


def corners(completions, images, log_extra, **_):
    log_extra("corners", [[each.getpixel((0, 0)) for each in own] for own in images])
    return [len(str(completion)) % 7 + place % 2 for place, completion in enumerate(completions)]


class Naming(InRounds):
    """Answers with a token for each picture that the request shows: the red of its corner."""

    takes_pictures = True

    def generate(self, requests, sampling):
        def named(request):
            keys = [key for key, row in request.inputs["picture"].tolist() if key and not row]
            ids = np.array([request.pictures[key].open().getpixel((0, 0))[0] for key in keys])
            return Sample(ids, np.full(len(ids), -5, np.float32), True)

        return [[named(request)] * len(request.seeds) for request in requests]
