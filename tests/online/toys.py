"""Tools and environments for `env=tools`, and a generator that says what each row's script tells it to."""

import asyncio
import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from framework.online.generation import Sample
from framework.testing import tiny_model
from framework_plugins.agents.tools import EndEpisode
from tests.data.stand_ins import stand_in

HERE = Path(__file__)


def tool_model(folder, template="qwen2_5"):
    """A tiny model with one of TRL's templates, and a token for each byte."""
    tokenizer = stand_in(template, folder).tokenizer
    tokenizer.pad_token = "<|endoftext|>"
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    tiny_model(folder, max_position_embeddings=4096, **ids)
    tokenizer.save_pretrained(folder)
    return folder


def called(name, /, **arguments):
    """A call in Qwen's form, but without the spaces that its template would write."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}\n</tool_call>"


def scripted(folder, scripts):
    """Overrides for a run in which a prompt that holds `[name]` is answered by one of `scripts[name]`, turn by turn."""
    (folder / "scripts.json").write_text(json.dumps(scripts))
    return (
        *("env=tools", "generation.max_new_tokens=200", f"generation.name='{HERE}:Scripted'"),
        f"+generation.scripts='{folder / 'scripts.json'}'",
    )


class Scripted:
    def __init__(self, policy, longest, scripts, max_batch_tokens, gather_weights):
        self.tokenizer = AutoTokenizer.from_pretrained(policy.source.path)
        self.scripts, self.chosen = json.loads(Path(scripts).read_text()), {}

    def update(self):
        pass

    def close(self):
        pass

    def generate(self, requests, sampling):
        return [[self.sample(r.prompt, *each) for each in zip(r.seeds, r.episodes, strict=True)] for r in requests]

    def sample(self, prompt, seed, episode):
        text = self.tokenizer.decode(prompt.tolist())
        turn, scripts = text.count("<|im_start|>assistant") - 1, self.scripts[re.search(r"\[(\w+)\]", text)[1]]
        if turn == 0:
            self.chosen[episode] = scripts[seed % len(scripts)]
        ids = self.tokenizer.encode(self.chosen[episode][turn] + "<|im_end|>")
        return Sample(np.array(ids, np.int32), None, True)


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: Top
        b: Bottom
    """
    return a / b


async def shout(text: str) -> str:
    """Shouts.

    Args:
        text: Words
    """
    await asyncio.sleep(0.01)
    if not text:
        raise asyncio.CancelledError
    return text.upper()


def leave(how: str) -> str:
    """Leaves.

    Args:
        how: Manner
    """
    if how == "exit":
        sys.exit(2)
    return next(iter(())) if how == "stop" else {"list": ["a", 1], "blocks": [{"type": "text", "text": "Bye"}]}[how]


def untyped(a):
    """Has no hints."""


BARRIER = threading.Barrier(64, timeout=30)


def meet() -> str:
    """Waits for 63 others."""
    BARRIER.wait()
    return "met"


class Counter:
    """An environment as TRL has them."""

    made = 0

    def __init__(self):
        Counter.made += 1
        self.number = Counter.made

    def reset(self, prompt, target):
        self.total, self.target = 0, target
        return f" Reach {target}."

    def add(self, step: int) -> int:
        """Adds.

        Args:
            step: Size
        """
        self.total += step
        return self.total

    def get_reward(self):
        return -abs(self.target - self.total) / 4


class Game:
    """An environment that answers as the user, ends episodes, and may hang."""

    def reset(self, **row):
        assert "environment" not in row
        self.moves = 0

    async def _user_turn(self, said):
        self.moves += 1
        return None if said == "7" else f"Not {said}"

    def resign(self) -> str:
        """Gives up."""
        raise EndEpisode("You lose")

    def flood(self) -> str:
        """Says too much."""
        return "." * 4096

    def hang(self) -> str:
        """Takes too long."""
        threading.Event().wait(20)

    async def get_reward(self):
        return 10 + self.moves


BOTH = {"counter": Counter, "game": lambda: Game()}


def total(environments, **_):
    return [environment.total / 10 for environment in environments]


def number(environments, **_):
    return [environment.number for environment in environments]


def said(prompts, completions, **_):
    """Depends on every message."""
    return [len("".join(m["role"] + m["content"] for m in c)) % 7 / 7 for c in completions]
