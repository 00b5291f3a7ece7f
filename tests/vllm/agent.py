"""The agents of these tests."""

import asyncio
import os
import random
from pathlib import Path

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


async def steps(count):
    """Waits for the engine to take so many steps, or for it to have been idle for a while."""
    log = Path(os.environ["RECORD"], "0.steps")  # two bytes for each
    size, idle = log.stat().st_size, 0
    end = size + 2 * count
    while size < end and idle < 100:
        await asyncio.sleep(0.002)
        size, before = log.stat().st_size, size
        idle = (idle + 1) * (size == before)


async def uneven(row, llm):
    """Six turns of 8 to 80 tokens, with tools between them that last for 1 to 10 of the engine's steps."""
    draw, context = random.Random(llm.seed), row["prompt_ids"][:7]
    for _ in range(6):
        sample = await llm.generate(context, max_new_tokens=round(8 * 10 ** draw.random()))
        context = [*context, *sample.ids.tolist(), 20]
        await steps(round(10 ** draw.random()))
    return sum(context) % 17 / 16


async def looking(row, llm):
    """Its tool shows one of two pictures after each turn. They have one size, and come again at every step."""
    messages = [{"role": "user", "content": "abc " * 32}]
    for turn in range(TURNS):
        reply = await llm.chat(messages, max_new_tokens=6)
        shown = {"type": "image", "image": tiny_picture((llm.seed + turn) % 2)}
        messages += [reply, {"role": "tool", "content": [shown]}]
    return llm.seed % 3
