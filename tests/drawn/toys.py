"""The reward and the agents of drawn runs. They are apart from the tests, so that a reward's process starts fast."""

from pathlib import Path


def reward(completion_ids, prompt_length, **_):
    """Arbitrary, and rarely the same for two samples. All samples of some prompts tie, and so have no gradient."""
    return [sum(ids) ** 1.5 % 1 * (length % 4 != 0) for ids, length in zip(completion_ids, prompt_length, strict=True)]


async def agent(row, llm):
    """Three calls: the second goes on from the first, and the third forks from the prompt."""
    from tests.drawn.dialects import sampled

    if "shots" in row:
        return await _looking(llm, *(Path(file).read_bytes() for file in row["shots"]))
    prompt = row["tokens"]
    first = await sampled(llm, prompt)
    await llm.generate([*prompt, *first, 9, 8], constraint=_another_constraint(llm))
    await llm.generate([*prompt[: len(prompt) // 2], 7, 7])


async def players(row, llm):
    """One role speaks twice, and the other in between, in two episodes of three. Their first calls earn a reward."""
    asker, answerer = llm.role("asker"), llm.role("answerer")
    first = (await asker.generate(row["tokens"])).ids.tolist()
    asker.reward(earned(first))
    said = [*row["tokens"], *first, 9]
    if llm.seed % 3:
        answer = (await answerer.generate(said)).ids.tolist()
        answerer.reward(earned(answer))
        said += answer
    last = (await asker.generate([*said, 8], constraint=_another_constraint(llm))).ids.tolist()
    return {"asker": earned(last), "answerer": -earned(last)}


def earned(ids):
    return sum(ids) ** 1.3 % 1 - 0.3


def _another_constraint(llm):
    return llm.sampling.constraint and type(llm.sampling.constraint).choice(["qaxe", "qax1", "qby", "qb"])


async def _looking(llm, *shots):
    """The same with a new picture in each call. The first and the third differ in nothing else."""
    from tests.drawn.dialects import look

    first, second = (
        {"role": "user", "content": [llm.picture(shot), {"type": "text", "text": "1"}]} for shot in shots[:2]
    )
    await llm.chat([first, await llm.chat([first]), second])
    await look(llm, shots[2], "1")
