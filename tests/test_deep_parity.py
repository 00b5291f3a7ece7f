"""The same update in any layout, where a pack is a deep trie. The reference reads one whole sequence at a time.

The conversations are made up. With `EPISODES=file.jsonl`, they are the shortest of that file's instead.
"""

import json
import os
import random
from functools import cache
from pathlib import Path

import pytest
from torch.utils.checkpoint import checkpoint
from transformers import AutoTokenizer

from framework.testing import assert_close, tiny_model, train
from tests import reference
from tests.data.vocabularies import assistant, save_tokenizer, template, user
from tests.model.families import FAMILIES

pytestmark = pytest.mark.slow
PROBE = "algo=dpo", f"algo.loss='{Path(__file__).parent / 'drawn/probes.py'}:pairs_probe'"
PAIRS, CONVERSATIONS = 10, 2  # in a step

# (family, ranks, layout, whether a step's trees are cut across packs)
ON_FORESTS = [
    ("qwen3_5_text", 2, "sp=adaptive model.gradient_checkpointing=true", False),
]
ON_CHATS = [
    ("llama", 1, "zero=stage0", False),
    ("llama", 2, "zero=stage3 train.micro_tokens=200", True),
]


def forest_of_pairs(draw):
    """Pairs that each leave an earlier sequence somewhere, and are cut into prompt and sides anywhere."""

    def fresh(most):
        return draw.choices(range(4, 44), k=draw.randint(1, most))

    sequences, rows = [draw.choices(range(4, 44), k=60)], []
    for _ in range(PAIRS - 2):
        parent = draw.choice(sequences[-3:])
        chosen = parent[: draw.randint(max(len(parent) - 25, 20), len(parent))] + fresh(1) + fresh(45)
        cut, fork = sorted(draw.sample(range(1, len(chosen)), 2))
        rejected = chosen[:fork] + fresh(30)
        rows.append({"prompt_ids": chosen[:cut], "chosen_ids": chosen[cut:], "rejected_ids": rejected[cut:]})
        sequences += [chosen, rejected]
    # A duplicate, and a row whose sides are both prefixes of another row's prompt and chosen side.
    ids = rows[-1]["prompt_ids"] + rows[-1]["chosen_ids"]
    rows += [rows[2], {"prompt_ids": ids[:3], "chosen_ids": ids[3:-1], "rejected_ids": ids[3:11]}]
    draw.shuffle(rows)
    return [row | {"weight": draw.choice([0.5, 2.0, 3.0])} for row in rows]


def made_up_conversation(draw):
    """Turns that reason, of which some call a tool, after a system prompt that all conversations share."""

    def words(most):
        return " ".join(draw.choices(["the", "answer", "is", "Paris", "yes", "what"], k=draw.randint(1, most)))

    messages = [{"role": "system", "content": "The capital is Paris. " * 4}]
    for _ in range(draw.randint(2, 4)):
        messages.append(user(words(6)))
        if draw.random() < 0.4:
            call = {"type": "function", "function": {"name": "look", "arguments": {"up": words(2)}}}
            messages += [assistant("", tool_calls=[call], reasoning_content=words(4))]
            messages += [{"role": "tool", "content": words(6)}]
        messages.append(assistant(words(6), reasoning_content=words(8)))
    return messages


def conversations():
    """Two steps of them. The second has a conversation, and one that is its first half."""
    if file := os.environ.get("EPISODES"):
        found = sorted((json.loads(line)["messages"] for line in Path(file).read_text().splitlines()), key=text_length)
        for call in (call for messages in found[:3] for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        found = [[message | {"content": message["content"] or ""} for message in messages] for messages in found[:3]]
    else:
        found = [made_up_conversation(random.Random(seed)) for seed in range(3)]
    answers = [place for place, message in enumerate(found[2]) if message["role"] == "assistant"]
    return [*found, found[2][: answers[(len(answers) - 1) // 2] + 1]]


def text_length(messages):
    return len(json.dumps(messages))


def turns_of(tokenizer, messages):
    """Each assistant turn after the history that generation would give it, without the newline that follows it."""
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(messages[: place + 1])["input_ids"]
            assert whole[: len(prompt)] == prompt
            yield {"prompt_ids": prompt, "completion_ids": whole[len(prompt) : -1]}


def sft_turn_by_turn(policy, _, turns):
    def logp(turn):
        return reference.score(policy, turn["prompt_ids"], turn["completion_ids"]).logp

    # Checkpointed, since eager attention over all turns of a real episode would not fit.
    scored = [checkpoint(logp, turn, use_reentrant=False) for turn in turns]
    return -reference.token_mean(scored), {"trained_tokens": sum(map(len, scored))}


def trie_size(sequences):
    nodes = {}
    for sequence in sequences:
        node = None
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def assert_shared(tokens, sequences, is_cut):
    exact, unshared = trie_size(sequences), sum(map(len, sequences))
    assert exact < unshared / 2, "the rows share too little to prove anything"
    assert exact < tokens < unshared if is_cut else exact <= tokens <= 1.25 * exact


@pytest.fixture(scope="module")
def forests(tmp_path_factory):
    """For a family: its model, two steps of pairs, and the reference's update."""

    @cache
    def of(family):
        model = tiny_model(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
        steps = [forest_of_pairs(random.Random(f"{family} {step}")) for step in range(2)]
        return model, steps, reference.train(reference.load(model), reference.pairs_probe, steps)

    return of


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """For a family: its model with Qwen3's template, the rows, each step's turns, and the reference's update."""

    @cache
    def of(family):
        folder, found = tmp_path_factory.mktemp(family), conversations()
        tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(folder / "tokenizer", template("qwen3")))
        if "EPISODES" in os.environ:  # whose sequences would be too long at a token for each byte
            tokenizer = tokenizer.train_new_from_iterator(
                [tokenizer.apply_chat_template(found[0], tokenize=False)], 900
            )
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 16384, "eos_token_id": tokenizer.eos_token_id}
        model = tiny_model(folder / "model", family, **(FAMILIES[family] if family != "llama" else {}) | sizes)
        tokenizer.save_pretrained(model)
        tokenizer = AutoTokenizer.from_pretrained(model)  # a family's own class may split text in another way
        steps = [found[:CONVERSATIONS], found[CONVERSATIONS:]]
        turns = [[turn for messages in step for turn in turns_of(tokenizer, messages)] for step in steps]
        expected = reference.train(reference.load(model), sft_turn_by_turn, turns)
        return model, [{"messages": messages} for messages in found], turns, expected

    return of


@pytest.mark.parametrize(("family", "count", "layout", "is_cut"), ON_FORESTS)
def test_the_update_on_a_deep_forest_is_the_references(ranks, forests, tmp_path, family, count, layout, is_cut):
    model, steps, expected = forests(family)
    settings = *PROBE, f"train.batch_size={PAIRS}", "checkpoint.at_end=false", *layout.split()
    actual = train(ranks(count), model, [row for step in steps for row in step], tmp_path, *settings)
    assert_close(actual, expected)
    sequences = [row["prompt_ids"] + row[side] for row in steps[0] for side in ("chosen_ids", "rejected_ids")]
    assert_shared(actual.metrics[0]["tokens"], sequences, is_cut)


@pytest.mark.parametrize(("family", "count", "layout", "is_cut"), ON_CHATS)
def test_the_update_on_rewritten_turns_is_the_references(ranks, chats, tmp_path, family, count, layout, is_cut):
    model, rows, turns, expected = chats(family)
    settings = "algo=sft", f"train.batch_size={CONVERSATIONS}", "checkpoint.at_end=false", *layout.split()
    actual = train(ranks(count), model, rows, tmp_path, *settings, *["train.micro_tokens=8192"] * (not is_cut))
    assert_close(actual, expected)
    tokens, sequences = actual.metrics[0]["tokens"], [turn["prompt_ids"] + turn["completion_ids"] for turn in turns[0]]
    if is_cut:  # where no two turns fit a pack together, nothing is shared
        assert trie_size(sequences) < tokens <= sum(map(len, sequences))
    else:
        assert_shared(tokens, sequences, is_cut)
