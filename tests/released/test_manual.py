"""The examples of the released manual, as `f8ab4ad.txt` records them, with tiny models and rows under their names.

Each command is checked as it is written, for as many ranks as it asks for. It then runs for a step on one rank, in the
order of its page. One that needs vLLM or a data set on the hub is only composed.
"""

import json
import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from framework import cli
from framework.cli.compose import compose
from framework.report.run_folder import RunFolder
from framework.tasks import task_module
from framework.tasks.rank import checked_job
from framework.testing import tiny_model
from tests.data.vocabularies import save_tokenizer, template
from tests.online.harnesses import tool_model
from tests.runs import on_rank

_, *_SECTIONS = re.split(r"^## (\S+\.md)$", Path(__file__).with_name("f8ab4ad.txt").read_text(), flags=re.MULTILINE)
PAGES = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))
HUB_DATA = re.compile(r"[\w-]+/[\w-]+")
COLUMNS = {"answer": "3", "result": "3", "keyword": "a", "weight": 1.0}
# Files that the manual leaves to its reader.
READERS = {
    "my_agent.py": "async def agent(row, llm):\n    await llm.chat(row['prompt'])\n    return 1.0\n",
    "reward.py": "def reward(completions, **_):\n    return [1.0 + n % 2 for n in range(len(completions))]\n",
    "my_rewards.py": "def compute_score(source, said, truth, extra):\n    return float(said == truth)\n",
    "chatml.jinja": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "books/one.txt": "Once upon a time.\n",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def jobs(page):
    """The arguments of each command. Of a sweep's, the last job's."""
    lines = "\n".join(blocks(page, "bash")).replace("\\\n", " ")
    for command in re.findall(r"python -m framework (.*)", lines):
        words = shlex.split(command, comments=True)
        if "-m" in words:
            words = [re.sub(r"^([\w.]+=)[^\[{']*,", r"\1", word) for word in words]
        yield [word for word in words if word not in ("-m", "--cfg", "job")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A dense model, a deep one for the page that freezes eight layers, and a mixture of experts."""
    home = tmp_path_factory.mktemp("models")
    dense = tool_model(home)
    shape = {"vocab_size": json.loads((dense / "config.json").read_text())["vocab_size"], "eos_token_id": None}
    deep = tiny_model(home / "deep", num_hidden_layers=9, **shape)
    experts = tiny_model(home / "experts", "qwen3_moe", num_experts=4, num_experts_per_tok=2, **shape)
    for model in (deep, experts):
        save_tokenizer(model, template("qwen2_5"))
    return {"dense": dense, "deep": deep, "experts": experts}


def provide(config, model, experts, own_files):
    """Puts models and rows wherever the command expects them, and neither its page nor an earlier command has."""
    for name in filter(None, [config.model.path, config.reference.path, *config.teacher.paths.values()]):
        if not Path(name).exists():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).symlink_to(experts if "A3B" in name else model)
    for name in sources(config):
        if name.endswith(".jsonl") and not name.startswith("runs/") and name not in own_files:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text("".join(json.dumps(row(name, config, n)) + "\n" for n in range(20)))
    if config.task.checkpoint:  # of a later step than the shortened run has taken
        Path(config.task.checkpoint).symlink_to("step-000001")


def sources(config):
    paths = config.data.path if isinstance(config.data.path, list) else [config.data.path]
    return [getattr(path, "path", path) for path in (*paths, config.data.eval_path) if path]


def row(file, config, number):
    prompt = {"prompt": [{"role": "user", "content": f"{number}+1?"}], "subject": ["math", "code"][number % 2]}
    if "pairs" in file or config.algo.name == "dpo":
        return prompt | {"chosen": "It is 3.", "rejected": "No."}
    return prompt | COLUMNS | {"completion": "It is 3."}


def run_shortened(config, ranks):
    """Checks a run as it is. Then takes one step of it, with short samples and on one rank; of a branch, a second."""
    count = config.sp.degree or config.launcher.nodes * (config.launcher.nproc or 2)
    online = checked_job(config, count, quiet=True).objective.online
    cut = online and config.task.name != "generate"  # the next command goes on with its samples
    short = replace(
        config,
        sp=replace(config.sp, degree=None),
        generation=replace(config.generation, max_new_tokens=4) if cut else config.generation,
        train=replace(config.train, steps=1 + bool(config.run.resume_from)),
    )
    (result,) = ranks(1).run(on_rank, short, {})
    assert RunFolder(short.run_dir).finished or config.task.name != "train"
    return result


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(jobs(page)) or "migrating" in page])
def test_the_examples_of_a_released_page_run_as_they_are_written(page, ranks, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    files = READERS | {"mine.yaml": "".join(blocks(page, "yaml"))}
    files |= {"rows.jsonl" if "agents" in page else "pairs.jsonl": text for text in blocks(page, "json")}
    files |= {found[1]: text for text in blocks(page, "python") if (found := re.match(r"# (\S+\.py)\n", text))}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        if name.endswith(".py"):  # those that no command names must import too
            runpy.run_path(name)

    for words in jobs(page):
        print("python -m framework", *words)
        config = compose(words)
        if config.generation.name.startswith("vllm") or any(map(HUB_DATA.fullmatch, sources(config))):
            continue
        provide(config, models["deep" if "algorithms" in page else "dense"], models["experts"], files)
        cli.run(config) if hasattr(task_module(config), "run") else run_shortened(config, ranks)

    monkeypatch.setattr(cli, "run", lambda config: run_shortened(config, ranks))
    for script in blocks(page, "python"):
        if '"runs/' in script or "framework.run(" in script:  # it loads what the commands saved, or makes runs
            exec(script, {"__name__": "__main__"})
