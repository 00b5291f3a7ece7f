"""The reward and the agent of drawn runs. They are apart from the tests, so that a reward's process starts fast."""


def reward(completion_ids, prompt_length, **_):
    """Arbitrary, and rarely the same for two samples. All samples of some prompts tie, and so have no gradient."""
    return [sum(ids) ** 1.5 % 1 * (length % 4 != 0) for ids, length in zip(completion_ids, prompt_length, strict=True)]


async def agent(row, llm):
    """Three calls: the second goes on from the first, and the third forks from the prompt."""
    prompt = row["tokens"]
    first = await llm.generate(prompt)
    await llm.generate([*prompt, *first.ids.tolist(), 9, 8])
    await llm.generate([*prompt[: len(prompt) // 2], 7, 7])
