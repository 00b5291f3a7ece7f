import json
from pathlib import Path

import pyarrow.parquet
import pytest

import framework.conf
from framework.cli.compose import compose
from framework.errors import UserError
from framework.online.checks import check_online
from framework.tasks.preflight import check_job
from framework.training.job import load_job
from tests.vision_models import tiny_picture, tiny_vision_model

RECIPES = {
    "grpo_gsm8k": ("grpo", {"question": "what is 2 and 2", "answer": "2 and 2\n#### 4"}),
    "dapo_math": ("dapo", {"prompt": "what is 2 and 2", "solution": "4"}),
    "dpo_long_context": ("dpo", {"prompt": "a b", "chosen": " c", "rejected": " d"}),
}
WITH_PICTURES = "docvqa", "nlvr"
WITH_TOOLS = {"calculator", "calculator_warm_start", "hotpotqa_search"}  # in test_agent_recipes.py


def test_every_recipe_is_tested():
    stored = {file.stem for file in Path(framework.conf.__file__).with_name("experiment").iterdir()}
    assert stored == {*RECIPES, *WITH_PICTURES, *WITH_TOOLS, "reasoning_gym"}  # that is in tests/environments


def test_the_recipe_on_documents_passes_the_checks_on_rows_of_its_shape(tmp_path):
    rows = [{"question": f"what is {n}", "image": {"bytes": tiny_picture(n)}, "answers": ["a"]} for n in range(40)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    model = tiny_vision_model(tmp_path / "model", "qwen3_vl", max_position_embeddings=8192)
    job = load_job(compose(["experiment=docvqa", f"model.path={model}", f"data.path={tmp_path}/rows.parquet"]), True)
    check_job(job)
    assert [picture.tokens for picture in job.splits.train[0].pictures.values()] > [1000]


def test_the_recipe_on_shapes_holds_out_other_pictures_than_it_trains_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/nlvr").mkdir(parents=True)
    rows = [{"image": {"bytes": tiny_picture(n % 66)}, "triangles": n % 3} for n in range(70)]  # 22 pictures have none
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "data/nlvr/dev.parquet")
    job = load_job(compose(["experiment=nlvr", f"model.path={tiny_vision_model(Path('model'), 'smolvlm')}"]), True)
    check_job(job)
    trained, held = ({key for e in own for key in e.pictures} for own in (job.splits.train, *job.splits.eval.values()))
    assert (len(trained), len(held), trained & held) == (4, 40, set())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_passes_the_checks_on_rows_of_its_shape(recipe, llama, tmp_path):
    algo, row = RECIPES[recipe]
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    own = [f"model.path={llama}", f"data.path={tmp_path / 'rows.jsonl'}", "generation=local"]
    job = load_job(
        compose([f"experiment={recipe}", *own, "model.config_overrides.max_position_embeddings=131072"]), True
    )
    check_job(job)
    assert (job.config.algo.name, len(job.splits.train)) == (algo, 1)


def test_a_recipe_keeps_its_settings_under_another_back_end():
    generation = compose(["experiment=dapo_math", "generation=vllm_server"]).generation
    assert (generation.name, generation.max_new_tokens) == ("vllm_server", 8192)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generation.url='ftp://here'", "generation.url=ftp://here is not allowed"),
        ("generation.sync=adapter", "trains no adapter"),
    ],
)
def test_server_settings_that_cannot_work_are_refused_before_any_weights_load(override, message):
    with pytest.raises(UserError, match=message):
        check_online(compose(["algo=grpo", "generation=vllm_server", override]), uses_reference=False)
