"""An agent and rewards for runs with a lag. They are apart from the tests, so that a reward's process starts fast."""

import threading


async def agent(row, llm):
    """Two calls. It leaves in its environment and its transcript what no file can hold."""
    first = await llm.generate([5, 6, 7])
    second = await llm.generate([5, 6, 7, *first.ids.tolist(), 9])
    llm.environment = threading.Lock()
    llm.transcript = (
        [{"role": "user", "content": "q\ud800" * 600}],
        [{"role": "assistant", "content": "a", "raw": b"\xff"}],
    )
    return float(second.ids.sum() % 5)


async def half_tied(completion_ids, **_):
    """Of two groups of three samples, the first ties and the second does not, whatever was drawn."""
    return [float(place == 3) for place in range(len(completion_ids))]


def varied(completion_ids, **_):
    return [sum(ids) % 17 / 16 for ids in completion_ids]
