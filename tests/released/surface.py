"""Describes what a release promises, as plain values that later releases are compared with.

At a release, `python -m tests.released.surface tests/released/<commit>.json` records it. A record is never edited.
"""

import dataclasses
import importlib
import inspect
import json
import re
import shlex
import sys
import tempfile
import tomllib
from pathlib import Path

from framework.cli.compose import compose
from framework.config import registry
from framework.testing import Ranks, tiny_model
from framework.training.job import load_job
from tests.parity import KINDS, rows_for
from tests.runs import Run

ROOT = Path(__file__).parents[2]
RECORDS = {file.stem: json.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.json"))}

# Beside each option of each group. Between them they hold every kind of key and value that a folder's name covers.
COMMANDS = (
    "",
    "algo=grpo sp=zigzag",
    "algo=dpo data.path=pairs.jsonl model.path=Qwen/Qwen3-8B sp=zigzag zero=stage3",
    "algo=simpo data.path=pairs.jsonl launcher=slurm launcher.nodes=2 launcher.nproc=8 launcher.partition=gpu",
    "algo=sft peft=lora peft.r=32 peft.merge=true data.path=chats.jsonl train.epochs=2 optim.lr=2e-4",
    "algo=sft data.path=[a.jsonl,{path:openai/gsm8k,subset:main}] sampler=weighted sampler.weights=[3,1]",
    "algo=kto data.path=a.csv data.eval_path.one=b.csv data.eval_path.two={path:c,split:dev} eval.every=10",
    "algo=dapo data.path=p.jsonl reward.functions=[math,length] reward.params.math.column=solution generation=vllm "
    "generation.engine_args.enforce_eager=true generation.max_logp_gap=0.3 reward.timeout_seconds=5 "
    "reward.fallback=null",
    "algo=gspo data.path=p.jsonl reward.functions=[math] generation=vllm_server generation.url=http://a:1 "
    "generation.sync=folder generation.folder=w generation.host=h generation.wait_seconds=1 generation.retries=0 "
    "generation.timeout_seconds=9 generation.max_requests=2 generation.temperature=0.7",
    "algo=grpo generation=custom generation.name=noise.py:Noise +generation.url=a +generation.level=0",
    "algo=sft algo.loss=confident.py:confident algo.params.bonus=0.05 data.path=rows.jsonl",
    "sampler.name=by_length.py:by_length +sampler.reverse=false collator.name=mine.py:Mine +collator.at_least=16",
    "algo=dpo data.path=pairs.jsonl run.resume_from=runs/first optim.lr=5e-7 checkpoint.every=5 logger=wandb",
    "algo=orpo data.path=pairs.jsonl model.config_overrides.rope_parameters.factor=4.0 optim.betas=[0.9,0.95] "
    "\"data.system_prompt='Soyez bref, ${s.v.p.} é'\" data.chat_template_kwargs.enable_thinking=false",
    "algo=grpo data.path=p.jsonl algo.beta=0 algo.num_generations=8 train.batch_size=8 train.epochs=1.0",
    "algo=rloo data.path=p.jsonl algo.num_generations=8 optim.lr=1e-6 train.micro_tokens=4096 data.workers=2",
    "task=eval data.eval_path=dev.jsonl model.path=runs/first/final",
    "experiment=grpo_gsm8k",
    "experiment=dapo_math",
    "experiment=dpo_long_context data.path=long.jsonl",
)
# Names outside `__all__` that a documented command, a config file or a public method's arguments lead to.
FIXED = (
    "framework.cli:main",
    "framework.parallel.kernels.base:Qkv",
    "framework.parallel.kernels.base:Scoring",
)


def folder_of(command):
    return str(compose(shlex.split(command)).run_dir)


def keys_of(command):
    groups = compose(shlex.split(command)).to_dict()
    return {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}


def resolve(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def describe(thing):
    """A function's parameters, a class's with its members, or a constant's value."""
    if inspect.isclass(thing):
        own = [base for base in thing.__mro__ if base.__module__.startswith("framework")]
        members = {name: member for base in reversed(own) for name, member in vars(base).items() if name[0] != "_"}
        members |= dict.fromkeys(f.name for f in dataclasses.fields(thing)) if dataclasses.is_dataclass(thing) else {}
        protocol = getattr(thing, "_is_protocol", False)
        built = not protocol and any({"__init__", "__new__"} & vars(base).keys() for base in own)
        return {
            "protocol": protocol,
            "parameters": _parameters(thing) if built else None,
            "members": {name: _parameters(m) if inspect.isfunction(m) else None for name, m in sorted(members.items())},
        }
    if inspect.isfunction(thing):
        return {"parameters": _parameters(thing)}
    return {"value": repr(thing)}


def digest_of(algo, model, folder):
    """The digest of two sources that span several of the tokenizer's chunks, with some rows held out."""
    turns = [("user", "is {} odd?"), ("assistant", "maybe."), ("user", "well?")]
    rows = [
        {
            "prompt": [{"role": role, "content": text.format(n)} for role, text in turns],
            "chosen": "yes" * (1 + n % 5),
            "rejected": "no",
            "answer": [n % 2, None, "é"],
        }
        for n in range(600)
    ]
    sources = {folder / "text.jsonl": rows, folder / "ids.jsonl": rows_for(algo)}
    for file, its_rows in sources.items():
        file.write_text("".join(json.dumps(row) + "\n" for row in its_rows))
    paths = ",".join(f"'{file}'" for file in sources)
    settings = f"data.path=[{paths}]", "data.eval_share=0.1", "generation.max_new_tokens=5"
    return load_job(compose([f"algo={algo}", f"model.path='{model}'", *settings]), quiet=True).splits.train.fingerprint


def written_by(algo, ranks, model, folder):
    """The files of a one-step run with an evaluation, and the names in each of its logs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_for(algo)))
    more = ["checkpoint.best_metric=eval/loss"]
    if KINDS.get(algo) == "prompts":
        more = ["checkpoint.best_metric=eval/reward", "algo.beta=0.1", "algo.num_generations=2"]
    settings = f"algo={algo}", f"data.path='{folder / 'rows.jsonl'}'", "train.steps=1", "data.eval_share=0.3"
    run = Run(model, folder / "run", (*settings, "eval.at_start=false", *more))
    run.train(ranks)
    logs = ("metrics.jsonl", "eval.jsonl", "rollouts.jsonl")
    return {log: sorted({name for line in run.lines(log) for name in line}) for log in logs} | {
        "status.json": sorted(run.status()),
        "files": sorted(str(path.relative_to(run.folder)) for path in run.folder.rglob("[!.]*")),
    }


def _parameters(function):
    def default(value):
        return getattr(value, "__name__", None) or repr(value)

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else default(p.default)] for p in parameters]


def _record():
    files = sorted(ROOT.glob("conf/*/[!_]*.yaml"))
    options = [f"{f.parent.name}={f.stem}" for f in files if f.parent.name != "experiment" and f.stem != "custom"]
    on_data = [f"{option} data.path=rows.jsonl" for option in options]
    section = (ROOT / "docs/plugins.md").read_text().partition("## The public interface")[2]
    modules = re.findall(r"^\| `([\w.]+)` \|", section, re.MULTILINE)
    names = [f"{module}:{name}" for module in modules for name in importlib.import_module(module).__all__]
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    algos = [file.stem for file in files if file.parent.name == "algo"]
    plain = keys_of("data.path=rows.jsonl")
    with tempfile.TemporaryDirectory() as scratch, Ranks(1) as ranks:
        model = tiny_model(Path(scratch, "model"))
        runs = {algo: written_by(algo, ranks, model, Path(scratch, algo)) for algo in algos}
        digests = {algo: digest_of(algo, model, Path(scratch)) for algo in ("sft", "dpo", "kto", "grpo")}
    return {
        "folders": {command: folder_of(command) for command in (*COMMANDS, *(f"algo={a}" for a in algos), *on_data)},
        "keys": {"data.path=rows.jsonl": plain}
        | {c: {k: v for k, v in keys_of(c).items() if k.startswith(c.split("=")[0]) or v != plain[k]} for c in on_data},
        "names": {name: describe(resolve(name)) for name in (*names, *FIXED)},
        "plugins": {
            f"{group}:{name}": describe(registry.load(group.removeprefix("framework."), name, group))["parameters"]
            for group, entries in groups.items()
            for name in entries
        },
        "runs": runs,
        "digests": digests,
    }


if __name__ == "__main__":
    sections = (
        f" {json.dumps(name)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        for name, entries in _record().items()
    )
    Path(sys.argv[1]).write_text("{\n" + "\n },\n".join(sections) + "\n }\n}\n")
