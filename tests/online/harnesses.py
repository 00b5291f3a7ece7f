"""Agents that reach the model over HTTP through real libraries, and a generator that says what a test tells it to."""

import asyncio
import json
from pathlib import Path

import numpy as np
import openai
from transformers import AutoTokenizer

from framework.online.generation import Sample
from framework.testing import tiny_model
from tests.data.vocabularies import save_tokenizer, template

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water", "parameters": PORT}}]
# The template would write other spaces, so a call that is written again cannot pass for the one that was sampled.
CALL = '<tool_call>\n{"name":"tide",  "arguments":{"port":"Hull"}}\n</tool_call><|im_end|>'
ANSWERS = ("The answer is 06:00.<|im_end|>", "The answer is no.<|im_end|>")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"


def tool_model(folder):
    """A tiny Llama with Qwen2.5's chat template."""
    size = len(AutoTokenizer.from_pretrained(save_tokenizer(folder / "tokenizer", template("qwen2_5"))))
    model = tiny_model(folder / "model", vocab_size=size, max_position_embeddings=16384, eos_token_id=None)
    return Path(save_tokenizer(model, template("qwen2_5")))


def spelt(tokenizer, text):
    """The ids of `text` with its first word spelt a letter at a time, as no tokenizer would write it."""
    pieces = [*text[:3], text[3:]] if text[:3].isalpha() else [text]
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]


class Scripted:
    """Says a choice from `turns[n]` after n tool results, and appends each prompt and sample to the file `record`."""

    def __init__(self, policy, longest, script):
        self.script = json.loads(Path(script).read_text())
        self.tokenizer = AutoTokenizer.from_pretrained(self.script["model"])

    def update(self):
        pass

    def close(self):
        pass

    def generate(self, requests, sampling):
        return [[self.sample(request.prompt.tolist(), seed) for seed in request.seeds] for request in requests]

    def sample(self, prompt, seed):
        choices = self.script["turns"][self.tokenizer.decode(prompt).count("<tool_response>\n")]
        ids = spelt(self.tokenizer, choices[seed % len(choices)])
        with Path(self.script["record"]).open("a") as file:
            file.write(json.dumps([prompt, ids]) + "\n")
        return Sample(np.array(ids, np.int32), None, True)


def scripted(folder, model, turns):
    """The overrides that choose `Scripted`, which records in `folder`/sampled.jsonl."""
    script = {"model": str(model), "turns": turns, "record": str(folder / "sampled.jsonl")}
    (folder / "script.json").write_text(json.dumps(script))
    return (
        *("generation=custom", "generation.name=tests.online.harnesses:Scripted"),
        *(f"++generation.script='{folder / 'script.json'}'", "algo.vllm_importance_sampling_correction=false"),
    )


def _goes_on(messages, message):
    """Adds the model's message, and the results of its calls. Says whether there were any."""
    calls = message.tool_calls or ()
    assert all(json.loads(call.function.arguments) == {"port": "Hull"} for call in calls)
    messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": "06:00"} for call in calls)]
    return bool(calls)


def _harness(messages, url):
    """It has a key and a temperature of its own, and only its URL is changed."""
    with openai.OpenAI(base_url=url, api_key="sk-its-own") as client:
        while True:
            reply = client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS, temperature=0.3)
            if not _goes_on(messages, reply.choices[0].message):
                return reply.choices[0].message.content


async def sync_client(row, llm):
    return float("06:00" in await asyncio.to_thread(_harness, list(row["prompt"]), llm.base_url))


async def blocking_client(row, llm):
    return float("06:00" in _harness(list(row["prompt"]), llm.base_url))


async def async_client(row, llm):
    messages = list(row["prompt"])
    async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        while True:
            reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            if not _goes_on(messages, reply.choices[0].message):
                return float("06:00" in reply.choices[0].message.content)


async def streaming_client(row, llm):
    messages = list(row["prompt"])
    async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        while True:
            async with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
                reply = await stream.get_final_completion()
            if not _goes_on(messages, reply.choices[0].message):
                return float("06:00" in reply.choices[0].message.content)


async def agents_library(row, llm, streamed=False):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def tide(port: str) -> str:
        """High water."""
        return {"Hull": "06:00"}[port]

    async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        model = agents.OpenAIChatCompletionsModel("any", client)
        agent = agents.Agent("Pilot", instructions="Be brief.", tools=[tide], model=model)
        if streamed:
            result = agents.Runner.run_streamed(agent, row["prompt"][-1]["content"])
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, row["prompt"][-1]["content"])
    return float("06:00" in result.final_output)


async def streaming_agents_library(row, llm):
    return await agents_library(row, llm, streamed=True)


async def careless(row, llm):
    """Sends a bad request and goes on. A third of its episodes then fail with an error that quotes the URL."""
    async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        try:
            await client.chat.completions.create(model="any", messages=[{"role": "narrator", "content": "Once"}])
        except openai.BadRequestError:
            llm.count("refused")
    reward = await async_client(row, llm)
    if row["fails"]:
        raise ConnectionError(f"no luck at {llm.base_url} with {llm.api_key}")
    return reward
