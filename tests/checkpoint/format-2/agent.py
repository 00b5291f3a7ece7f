async def agent(row, llm):
    """Three calls. The second goes on from the first, and the third forks from the prompt."""
    first = await llm.generate([5, 6, 7])
    second = await llm.generate([5, 6, 7, *first.ids.tolist(), 9])
    third = await llm.generate([5, 6, 8])
    return float((second.ids.sum() + third.ids.sum()) % 5)
