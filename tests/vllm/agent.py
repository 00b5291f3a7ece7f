"""The agents of these tests."""

import asyncio
import random

from tests.vision_models import tiny_picture

SHARED = random.Random(0).choices(range(10, 44), k=128)
TURNS = 3


async def agent(row, llm):
    """Its context begins with a block of the prefix cache that all episodes share, and one of its own."""
    context = SHARED + random.Random(llm.seed).choices(range(10, 44), k=130)
    for turn in range(TURNS):
        sample = await llm.generate(context, max_new_tokens=6 + turn)
        context = [*context, *sample.ids.tolist(), 20 + turn, 21]
    return sum(context) % 17 / 16


async def uneven(row, llm):
    """Six turns of 8 to 80 tokens, with tools of 2 to 20 ms between them."""
    draw, context = random.Random(llm.seed), row["prompt_ids"][:7]
    for _ in range(6):
        sample = await llm.generate(context, max_new_tokens=round(8 * 10 ** draw.random()))
        context = [*context, *sample.ids.tolist(), 20]
        await asyncio.sleep(0.002 * 10 ** draw.random())
    return sum(context) % 17 / 16


async def looking(row, llm):
    """Its tool shows one of two pictures after each turn. They have one size, and come again at every step."""
    messages = [{"role": "user", "content": "abc " * 32}]
    for turn in range(TURNS):
        reply = await llm.chat(messages, max_new_tokens=6)
        shown = {"type": "image", "image": tiny_picture((llm.seed + turn) % 2)}
        messages += [reply, {"role": "tool", "content": [shown]}]
    return llm.seed % 3
