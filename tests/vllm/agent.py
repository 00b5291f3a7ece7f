"""An agent whose context begins with a block of the prefix cache that all episodes share, and one of its own."""

import random

SHARED = random.Random(0).choices(range(10, 44), k=128)
TURNS = 3


async def agent(row, llm):
    context = SHARED + random.Random(llm.seed).choices(range(10, 44), k=130)
    for turn in range(TURNS):
        sample = await llm.generate(context, max_new_tokens=6 + turn)
        context = [*context, *sample.ids.tolist(), 20 + turn, 21]
    return sum(context) % 17 / 16
