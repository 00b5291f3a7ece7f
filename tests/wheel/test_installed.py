"""Longrein as `tests/wheel/run.sh` has installed it, with no extras and no checkout in reach."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from framework.testing import tiny_rows
from tests.pages import write_examples

ROOT = Path(__file__).parents[2]


@pytest.fixture
def installed(tmp_path):
    def call(program, *arguments, code=0):
        command = [Path(os.environ["INSTALLED"], program), *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == code, done.stdout
        return done.stdout

    return call


def steps(run):
    assert (run / "final/model.safetensors").exists()
    assert (run / "report.html").exists()
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_every_config_file_is_there_and_none_is_at_the_top_level(installed):
    package = Path(installed("python", "-c", "import framework; print(framework.__path__[0])").strip())
    assert not package.is_relative_to(ROOT)
    ours, theirs = ({p.relative_to(top) for p in top.rglob("*.yaml")} for top in (ROOT / "conf", package / "conf"))
    assert ours == theirs
    assert not {"conf", "tests", "benchmarks"} & {path.name for path in package.parent.iterdir()}
    assert not (package.parent / "hydra_plugins/__init__.py").exists()  # it would hide other packages' plugins
    assert "slic" in installed("framework", "--help")


def test_it_also_runs_inside_a_clone_whose_own_package_then_comes_first(installed, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    assert "name: grpo" in installed("python", "-m", "framework", "algo=grpo", "--cfg", "job")


def test_the_main_job_runs_from_a_script(installed, tmp_path, llama):
    (tmp_path / "train.py").write_text(
        "import framework, sys\n"
        "if __name__ == '__main__':\n"
        "    print('last step', framework.run('algo=grpo', 'sp=zigzag', 'run.demo=true', *sys.argv[1:])['step'])\n"
    )
    assert "last step 2" in installed("python", "train.py", f"model.path={llama}", "train.steps=2", "run.dir=run")
    assert all("reward" in step for step in steps(tmp_path / "run"))


def test_the_manuals_own_loop_runs(installed, tmp_path, llama):
    write_examples(ROOT / "docs/your-own-loop.md", tmp_path)
    losses = re.findall(r"^\d+\.\d+$", installed("python", "sft.py", f"model.path={llama}", "optim.lr=1e-2"), re.M)
    assert len(losses) == 4
    assert float(losses[-1]) < float(losses[0])
    assert (tmp_path / "model/model.safetensors").exists()


def test_a_sweep_runs_a_users_file_with_the_example_plugin(installed, tmp_path, llama):
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("pairs")))
    (tmp_path / "mine.yaml").write_text(f"model: {{path: {llama}}}\ndata: {{path: pairs.jsonl}}\ntrain: {{steps: 1}}\n")
    assert "2 of 2 jobs finished" in installed("python", "-m", "framework", "-m", "mine.yaml", "algo=dpo,slic")
    runs = sorted((tmp_path / "runs").iterdir())
    assert [(run.name.partition("-")[0], len(steps(run))) for run in runs] == [("dpo", 1), ("slic", 1)]


def test_each_missing_extra_names_the_command_that_installs_it(installed, tmp_path, llama):
    wanted = {
        "logger=wandb": "pip install 'wandb>=0.20'",
        "logger=tensorboard": "pip install 'tensorboard>=2.18'",
        "peft=qlora": "pip install 'bitsandbytes<0.51,>=0.49'",
        "algo=grpo generation=vllm": "pip install 'vllm<0.33,>=0.32'",
        "sp=zigzag sp.backend=ring_flash_attn collator=packed": "pip install --no-build-isolation 'flash-attn<3,>=2.7'",
    }
    (tmp_path / "each.py").write_text(
        "import framework, sys\n"
        "for settings in sys.argv[2:]:\n"
        "    try:\n"
        "        framework.run(sys.argv[1], 'run.demo=true', *settings.split())\n"
        "    except framework.UserError as error:\n"
        "        print('refused:', error)\n"
    )
    output = installed("python", "each.py", f"model.path={llama}", *wanted)
    messages = [line for line in output.splitlines() if line.startswith("refused:")]
    for message, command in zip(messages, wanted.values(), strict=True):
        assert command in message
