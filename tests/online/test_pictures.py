"""Pictures in online runs: from rows, tools and requests to the back end, the rewards, the trainer and the logs."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
from trl.chat_template_utils import qwen3_template

import framework
from framework.cli.compose import compose
from framework.config.data import DataConfig
from framework.data.picture import Picture, key_of
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.online.episodes.episode import pictures_shown
from framework.online.rewards.function import RewardCall, RewardInputs, RowId
from framework.testing import tiny_model, train
from framework.training.job import load_job
from tests.data.test_every_template import TOOLS
from tests.data.vocabularies import template, user
from tests.episodes.test_inputs import AGENTS
from tests.episodes.wandering import drew
from tests.online.seeing import HERE, encoded, image, seeing_model
from tests.online.test_chat_templates import JSON_CALL, RESULT, Talk
from tests.online.test_tool_agent import SERVER
from tests.online.toys import called, connect, scripted
from tests.runs import Run
from tests.vision_models import tiny_picture

SHOWN = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("model"))


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def corner(seed):
    return list(image(seed).getpixel((0, 0)))


@pytest.mark.parametrize("habit", ["numbers pictures", "shows none in a result"])
def test_each_prompt_is_the_processors_and_extends_the_last(model, habit):
    vocabulary, source = load_vocabulary(str(model), DataConfig()), template("qwen3_vl")
    tokenizer, moved = vocabulary.tokenizer, habit == "shows none in a result"
    if moved:
        tokenizer.chat_template, tokenizer.response_template = "".join(source.rsplit(SHOWN, 1)), qwen3_template
    variables = {"add_vision_id": habit == "numbers pictures"}
    talk, messages = Talk(vocabulary, chat_template_kwargs=variables), [user("When?")]
    stock, keys = list(messages), []
    for turn in range(5):
        reply, picture = talk.say(messages, JSON_CALL), {"type": "image", "image": tiny_picture(turn)}
        messages += [reply.message, RESULT | {"content": [{"type": "text", "text": "Here"}, picture]}]
        stock += (
            [reply.message, RESULT | {"content": "Here[picture below]"}, user([picture])] if moved else messages[-2:]
        )
        text = tokenizer.apply_chat_template(stock, TOOLS, add_generation_prompt=True, tokenize=False, **variables)
        expected = vocabulary.pictures.processor(text=[text], images=[list(map(image, range(turn + 1)))])
        prompt = talk.session.call(messages, TOOLS).prompt
        assert prompt.ids.tolist() == list(expected["input_ids"][0])
        assert talk.extends(reply, messages)
        keys += [key_of(tiny_picture(turn))] * 6
        assert prompt.inputs["picture"][prompt.ids == vocabulary.pictures.placeholder_id, 0].tolist() == keys


def test_a_template_with_no_place_for_a_tools_picture_is_refused(model):
    vocabulary = load_vocabulary(str(model), DataConfig())
    vocabulary.tokenizer.chat_template = template("qwen2_5")
    with pytest.raises(UserError, match="neither in a result nor"):
        Talk(vocabulary).text([user("When?"), RESULT | {"content": [{"type": "image", "image": image(0)}]}])


@pytest.mark.slow
def test_ten_screenshots_are_one_branch_and_a_broken_one_is_the_tools_error(ranks, model, tmp_path):
    looks = [called("look", n=n) for n in (*range(1, 10), -1)]
    settings = (
        *("algo=grpo", "algo.num_generations=2", "train.steps=1", "train.batch_size=1", "checkpoint.at_end=false"),
        *scripted(tmp_path, {"a": [[*looks, "Done"]]}),
        *(f"env.tools=['{HERE}:look']", f"reward.functions=['{HERE}:corners']"),
    )
    (metrics,) = train(ranks(1), model, asking(tmp_path, 1, "[a]"), tmp_path, *settings).metrics
    assert (metrics["images"], metrics["episodes/branches"], metrics["episodes/tool_errors"]) == (10, 1, 1)
    placeholder = load_vocabulary(str(model), DataConfig()).pictures.placeholder_id
    for line in lines_of(tmp_path / "run/rollouts.jsonl"):
        assert line["extra"]["corners"] == list(map(corner, range(10)))
        assert "cannot be decoded" in line["messages"][-2]["content"]
        ((ids, spans),) = (sequence.values() for sequence in line["sequences"])
        assert ids.count(placeholder) == 10
        assert [token for start, end in spans for token in ids[start:end]] == line["completion_ids"]


@pytest.mark.slow
def test_an_mcp_servers_picture_goes_only_to_a_model_that_sees():
    async def shown(sees):
        async with AsyncExitStack() as stack:
            (show,) = (tool for tool in await connect(SERVER, stack, sees) if tool.name == "show")
            return await show.function(encoded=encoded(0))

    words, _, picture = asyncio.run(shown(True))
    assert (words["text"], picture["image"].partition(",")[2]) == ("Here", encoded(0))
    assert asyncio.run(shown(False)) == "Here\n[image left out]"


def test_a_reward_gets_pictures_decoded_only_if_it_looks_at_them():
    first, second = (Picture(key_of(content), content, 6) for content in map(tiny_picture, range(2)))
    samples = RewardInputs([RowId(0)] * 3, {"completions": ["a"] * 3}, None, pictures=[[first, second], [first], []])

    def scores(function, samples=samples):
        with mock.patch.object(Picture, "open", autospec=True, side_effect=Picture.open) as opened:
            return [own.value for own in RewardCall("r", function, samples).run().samples], opened.call_count

    assert scores(lambda completions, **_: [1] * 3) == ([1] * 3, 0)
    assert scores(lambda **given: [len(own) for own in given["images"]]) == ([2, 1, 0], 2)
    assert scores(lambda image: [own and own.width for own in image]) == ([24, 24, None], 1)
    assert scores(lambda image="text": [len(image)] * 3, replace(samples, pictures=())) == ([4] * 3, 0)


def asking(folder, rows, words="?"):
    """Rows with the same words, and each a picture of its own in a file."""
    for n in range(rows):
        (folder / f"{n}.png").write_bytes(tiny_picture(n))
    return [{"prompt": [user(f"<image>{words}")], "images": [f"{n}.png"]} for n in range(rows)]


def on_rows(model, folder, name, rows, *settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = "algo=grpo", "algo.num_generations=4", "train.batch_size=2", "generation.max_new_tokens=3"
    usual += (f"data.path='{folder / 'rows.jsonl'}'", f"reward.functions=['{HERE}:corners']")
    return Run(model, folder / name, (*usual, *settings))


@pytest.mark.slow
def test_pictures_sent_over_http_are_told_apart_and_wait_in_a_checkpoint_once(ranks, model, tmp_path):
    agent = "env=agent", f"env.function='{HERE}:compare'", f"+env.path='{tmp_path / '0.png'}'"
    settings = *agent, "algo.rollout_lag=1", "train.steps=2", f"generation.name='{HERE}:Naming'"
    run = on_rows(model, tmp_path, "run", asking(tmp_path, 2), *settings)
    run.stop(ranks(2), 1)
    stored = (run.folder / "checkpoints/step-000001/position.safetensors").read_bytes()
    assert [stored.count(tiny_picture(seed)) for seed in (0, 1, 100, 101)] == [1] * 4
    run.train(ranks(1))
    assert [run.lines()[-1][name] for name in ("images", "episodes/paths", "episodes/urls")] == [4, 1, 1]
    for line in run.lines("rollouts.jsonl"):
        assert "base64" not in str(line | {"thumbnails": None})  # the report's, of which a step has a few
        shown = line["row"], 100 + int(line["rewards"]["env"])
        assert line["extra"]["corners"] == list(map(corner, shown))
        assert line["completion_ids"] == [corner(seed)[0] for seed in shown]


@pytest.mark.slow
def test_the_best_samples_about_pictures_are_rows_to_train_on(ranks, model, tmp_path):
    settings = "task=generate", "task.keep=best", "task.min_reward=0", f"generation.name='{HERE}:Naming'"
    agent = "env=agent", f"env.function='{HERE}:compare'", "+env.path=none"
    for name, more, pictures in (("turns", (), 1), ("episodes", agent, 2)):
        run = on_rows(model, tmp_path, name, asking(tmp_path, 2), *settings, *more)
        run.train(ranks(1))
        words = "algo=sft", f"model.path='{model}'", f"data.path='{run.folder / 'best.jsonl'}'"
        rows = load_job(compose(words), 1).splits.train
        assert [pictures_shown(rows[n])[0].content() for n in range(2)] == [tiny_picture(0), tiny_picture(1)]
        assert len(rows[0].pictures) == pictures


def test_the_rows_pictures_follow_their_placeholders_in_an_agents_own_ids(ranks, model, tmp_path):
    agent = "env=agent", f"env.function='{HERE}:reworded'", f"generation.name='{HERE}:Naming'"
    run = on_rows(model, tmp_path, "run", asking(tmp_path, 2), "task=generate", *agent)
    run.train(ranks(1))
    assert [line["completion_ids"] for line in run.lines("samples.jsonl")] == [corner(n // 4)[:1] for n in range(8)]


def _sampled_and_trained(model, prompts, back_end):
    with framework.Trainer(f"model.path='{model}'", f"generation.name='{back_end}'") as trainer:
        groups = trainer.sample(prompts, n=3, max_new_tokens=8)
        rows = [sample.row(advantage=n + 1) for group in groups for n, sample in enumerate(group)]
        with mock.patch.object(trainer, "passes", wraps=trainer.passes) as passes:
            return groups, trainer.forward_backward(rows, loss="grpo"), passes.call_args.args[1]


def test_a_scripts_samples_are_trained_with_their_pictures(ranks, model):
    prompts = [{"prompt": [user("<image>?")], "images": [tiny_picture(n)]} for n in range(2)]
    ((groups, metrics, examples),) = ranks(1).run(_sampled_and_trained, model, prompts, f"{HERE}:Naming")
    assert [group[0].ids.tolist() for group in groups] == [corner(n)[:1] for n in range(2)]
    assert [pictures_shown(example)[0].content() for example in examples] == [tiny_picture(n // 3) for n in range(6)]
    assert metrics["images"] == 2


def test_a_scripts_samples_are_trained_with_their_routing(ranks, tmp_path):
    model = tiny_model(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2)
    ((_, _, examples),) = ranks(1).run(_sampled_and_trained, model, [{"prompt_ids": [5] * 9}], f"{AGENTS}:Routed")
    assert len({example.inputs["routing"].tobytes() for example in examples}) == 1
    for (turn,) in (example.continuations for example in examples):
        assert turn.inputs["routing"][:-1].tolist() == [drew(*each) for each in zip(turn.ids[1:], count(9))]
