"""`task=plan` on the published shapes of real models, against figures worked out by hand."""

import inspect
import json
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.layouts import fastest_of_all, setup_of
from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.model.source import ModelSource
from framework.parallel.forest import Forest, Segment
from framework.parallel.layout import adaptive_layout
from framework.parallel.plan import plan as rectangles
from framework.planning.layouts import best, layouts
from framework.planning.memory import peak_memory
from framework.planning.shape import ModelShape
from framework.planning.speed import step_speed
from framework.planning.workload import PackSize
from framework.tasks.plan import planned_setup
from framework.testing import tiny, tiny_rows
from tests.vision_models import tiny_picture, tiny_vision_model

GIB = 2**30
LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
CONFIGS = {
    "8b": ("llama", LLAMA_8B),
    "70b": (
        "llama",
        LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    ),
    "mixtral": ("mixtral", {}),
    "wide": ("llama", LLAMA_8B | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 512}),
}
PARAMETERS = {"8b": 8_030_261_248, "mixtral": 46_702_792_704}  # from their model cards
# Rank 16 on q, k, v, o, gate, up and down: 16 times the sum of each one's inputs and outputs, in 32 layers.
LORA_8B = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a model of which there is only a config.json, and gives plan.json."""
    monkeypatch.chdir(tmp_path)

    def planned(model, *settings):
        model_type, values = CONFIGS[model]
        AutoConfig.for_model(model_type, **values).save_pretrained(model)
        config = compose(["task=plan", f"model.path={model}", *" ".join(settings).split()])
        run_task(config)
        return json.loads((config.run_dir / "plan.json").read_text())

    return planned


def find(planned, *wanted):
    """The first layout with these overrides, which is the one without offloading."""
    return next(layout for layout in planned["layouts"] if set(wanted) <= set(layout["overrides"]))


def test_the_state_is_18_bytes_a_parameter_of_which_each_stage_shards_more(plan):
    model = "mixtral"
    planned = plan(model, "algo=sft task.tokens=2048 task.gpus=16")
    for stage, each in ((1, 6 + 12 / 16), (2, 2 + 16 / 16), (3, 18 / 16)):
        layout = find(planned, "sp=none", f"zero=stage{stage}")
        assert layout["state_bytes"] == pytest.approx(each * PARAMETERS[model])
        assert layout["peak_bytes"] == pytest.approx(sum(layout["parts"].values()))
        assert layout["fits"] == (layout["peak_bytes"] <= 72 * GIB)


@pytest.mark.slow
def test_lora_has_state_for_its_adapter_alone_and_is_its_own_reference(plan):
    settings = "algo=dpo reference=live task.tokens=2048 task.gpus=1"
    lora, full = (find(plan("8b", settings, peft), "zero=stage1") for peft in ("peft=lora", "peft=none"))
    assert lora["state_bytes"] == pytest.approx(2 * PARAMETERS["8b"] + 18 * LORA_8B)
    assert (lora["parts"]["frozen models"], full["parts"]["frozen models"]) == (0, 2 * PARAMETERS["8b"])
    assert find(plan("8b", "algo=dpo task.tokens=2048"), "zero=stage1")["parts"]["frozen models"] == 0  # it is cached


def test_a_rings_traffic_is_a_lap_of_keys_and_values_for_each_pass_and_one_of_their_gradient(plan):
    keep = "auto"
    planned = plan("8b", f"algo=sft task.tokens=131072 train.batch_size=1 model.keep_attention={keep}")
    block = 131072 / 8 * 2 * 8 * 128  # numbers that a rank holds in one layer
    sent = find(planned, "sp=zigzag", "sp.degree=8", "zero=stage3")["sp_bytes_sent"]
    assert sent == pytest.approx(32 * block * (2 * 7 * 2 + 8 * 4))


def test_the_keys_that_adaptive_is_planned_to_fetch_are_about_those_of_its_busiest_rank():
    window = None
    ends = np.cumsum([4000] + [125] * 32).tolist()
    forest = Forest(tuple(map(Segment, [0, *ends], ends)))
    ranks = adaptive_layout(forest, 4, None, 6000, 2000).tokens
    most = max(
        sum(len(rectangles(forest, own, its, window).keys()) for its in ranks if its is not own) for own in ranks
    )
    assert PackSize.of(forest, 0).fetched(window, 4, 6000)[0] == pytest.approx(most, rel=0.1)


@pytest.mark.slow
def test_the_choice_is_within_a_tenth_of_the_fastest_layout_of_an_exhaustive_search():
    """ZeRO's traffic decides, and a pack has room for six rows: fewer than the step has, and no power of two."""
    hardware = "task.gpus=2 task.gpus_per_node=1 task.network_gbps=100 task.gpu_memory_gib=56"
    setup = setup_of("Qwen3-30B-A3B", False, f"algo=sft peft=lora task.tokens=8192 train.batch_size=24 {hardware}")
    found, (least, _) = layouts(setup), fastest_of_all(setup)
    assert least <= best(found).speed.seconds <= 1.1 * least
    assert all(layout.speed.seconds > 1.5 * least for layout in found if layout.fits and layout.setup.share <= 8192)


@pytest.mark.slow
def test_rows_of_mixed_lengths_under_a_window_on_a_slow_network_get_adaptive():
    settings = "algo=sft peft=lora task.gpus=4 task.gpus_per_node=1 task.network_gbps=25 task.tokens=131072"
    assert best(layouts(setup_of("Mistral-7B", True, settings))).overrides[0] == "sp=adaptive"


@pytest.mark.slow
def test_heads_that_no_flash_kernel_takes_are_priced_as_tiles(plan, capsys):
    flash, tiles = (
        plan(model, "algo=sft task.tokens=32768 task.gpus=1 peft=lora")["chosen"] for model in ("8b", "wide")
    )
    assert tiles["step_seconds"] > 5 * flash["step_seconds"]
    assert "the 32 layers that take the tiled kernel" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_mixture_has_adapters_on_all_of_its_experts_and_its_routing_takes_memory(plan, capsys):
    settings = "algo=grpo generation=vllm_server peft=lora task.tokens=1024 task.gpus=1 algo.routing_replay="
    replayed, free = (find(plan("mixtral", settings + value), "zero=stage1") for value in ("auto", "false"))
    # An expert's gate and up are one matrix, which gets twice the rank.
    adapter = 32 * 16 * (2 * 8192 + 2 * 5120 + 8 * (2 * (4096 + 2 * 14336) + 14336 + 4096))
    assert free["state_bytes"] == pytest.approx(2 * PARAMETERS["mixtral"] + 18 * adapter)
    assert replayed["peak_bytes"] - free["peak_bytes"] == 8192 * 32 * 2 * 8
    said = capsys.readouterr().out
    assert said.count("routing takes 64 bytes a token") == 1
    assert f"({(12.88e9 + adapter) / 1e9:.3g}B active)" in said


def test_a_streams_reference_stays_in_memory(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("pairs")))
    settings = f"task=plan algo=dpo model.path={llama} data.path={tmp_path}/rows.jsonl train.steps=2 data.streaming="
    prepared, streamed = (planned_setup(compose(f"{settings}{value}".split())) for value in ("false", "true"))
    assert peak_memory(prepared).parts["frozen models"] == 0 < peak_memory(streamed).parts["frozen models"]
    assert "the stream's first rows" in streamed.workload.description


@pytest.mark.slow
def test_every_layout_composes_over_the_users_own_layout_and_leaves_peft_alone(plan):
    own = "peft=qlora sp=hybrid sp.degree=4 sp.ulysses_degree=2 zero.offload_optimizer=true train.micro_tokens=9"
    planned = plan("8b", own, run := "algo=sft task.tokens=300000 task.gpus=4")
    stages, setup = set(), planned_setup(compose(f"task=plan model.path=8b {own} {run}".split()))
    for layout in planned["layouts"]:
        merged = {text.partition("=")[0]: text for text in (*own.split(), *layout["overrides"])}
        config = compose(["algo=sft", "data.path=rows.jsonl", *merged.values()])
        config.sp.degrees(config.launcher.nproc)
        assert config.peft.name == "qlora"
        assert layout["peak_bytes"] == round(peak_memory(replace(setup, config=config)).peak)
        assert (layout["host_bytes"] > 0) == (config.zero.offload_optimizer or config.model.offload_activations)
        stages.add(config.zero.stage)
    assert stages == {1, 2}  # stage 0 has no bfloat16, and stage 3 no four-bit weights


@pytest.mark.slow
def test_where_nothing_fits_it_names_the_least_hardware_that_would_do(plan, capsys):
    settings = "algo=sft task.tokens=262144 task.gpu_memory_gib=24"
    assert plan("70b", settings, "task.gpus=2")["chosen"] is None
    *_, said, overrides = capsys.readouterr().out.splitlines()
    gpus = int(said.partition("it takes ")[2].split()[0])
    assert plan("70b", settings, f"task.gpus={gpus}")["chosen"]["overrides"] == overrides.split()
    assert plan("70b", settings, f"task.gpus={gpus // 2}")["chosen"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algo=sft", "set data.path or task.tokens"),
        ("task.tokens=100 task.gpus=12", "task.gpus=12 is no whole number of nodes of 8"),
        ("algo=grpo task.tokens=512", "no room for a prompt beside generation.max_new_tokens=512"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(plan, settings, message):
    with pytest.raises(UserError, match=message):
        plan("8b", settings)


@pytest.mark.slow
def test_the_plan_ends_with_the_users_own_command_in_the_chosen_layout(llama, tmp_path):
    (tmp_path / "my rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("pairs")))
    (tmp_path / "mine.yaml").write_text("algo: simpo\ndata: {path: my rows.jsonl}\n")

    own = ["-m", "framework", "mine.yaml", f"model.path={llama}", "run.dir=my run"]
    done = subprocess.run([sys.executable, *own, "task=plan", "task.gpus=1"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    chosen = json.loads((tmp_path / "my run/plan.json").read_text())["chosen"]
    assert shlex.split(done.stdout.decode().splitlines()[-1]) == ["python", *own, *chosen["overrides"]]


def test_a_tower_is_planned_with_the_patches_that_it_makes_of_a_picture(tmp_path):
    folder = tiny_vision_model(tmp_path, "gemma3")
    config = compose([f"model.path={folder}", "data.path=rows.jsonl"])
    tower = ModelShape.of(ModelSource.describe(config.model), config.peft, sees=True).tower
    processor, model = (
        load_vocabulary(str(folder), config.data).pictures,
        AutoModelForImageTextToText.from_pretrained(folder),
    )
    picture, seen = processor.read(tiny_picture(0)), []
    for name, module in model.named_modules():
        if name.endswith((".0.mlp", ".0.feed_forward")):
            module.register_forward_hook(lambda _, __, out: seen.append(out.shape))
    taken = inspect.signature(model.model.get_image_features).parameters
    model.model.get_image_features(
        **{name: value for name, value in processor.pixels(picture).items() if name in taken}
    )
    ((*patches, width),) = seen
    assert (tower.layers, tower.hidden) == (2, width)
    assert tower.patches * picture.tokens == pytest.approx(np.prod(patches), rel=0.2)  # a class token, or padding


def setup_on_rows(llama, folder, settings):
    for kind in ("completions", "pairs", "prompts"):
        (folder / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows(kind)))
    (folder / "long.jsonl").write_text(
        json.dumps({"prompt_ids": [5], "chosen_ids": [6] * 200, "rejected_ids": [7] * 200})
    )
    given = f"task=plan task.gpus=1 model.path={llama} train.batch_size=1 {settings}"
    return planned_setup(compose(given.replace("ROWS", str(folder)).split()))


def test_a_further_loss_needs_the_memory_that_it_would_alone_and_adds_its_time(llama, tmp_path):
    main = "algo=sft data.path=ROWS/completions.jsonl"
    sft, dpo, both = (
        setup_on_rows(llama, tmp_path, own)
        for own in (
            main,
            "algo=dpo data.path=ROWS/long.jsonl reference=live",
            main + " algo.also.pairs={loss:dpo,path:ROWS/long.jsonl}",
        )
    )
    assert peak_memory(sft).peak < peak_memory(dpo).peak == peak_memory(both).peak
    assert step_speed(both).seconds == pytest.approx(step_speed(sft).seconds + step_speed(dpo).seconds)


def test_a_teachers_own_prompts_take_its_time_and_memory(llama, tmp_path):
    """The policy reads 2 + 2 tokens. The teacher reads 400 + 2, which the tiny tokenizer gives a letter each."""
    (tmp_path / "hint.py").write_text("def hint(row):\n    return row['notes']\n")
    setups = []
    for column, setting in ("notes", ""), ("teacher_prompt", ""), ("notes", "teacher.prompt=ROWS/hint.py:hint"):
        row = {"prompt_ids": [5, 6], "completion_ids": [7, 8], column: "a" * 400}
        (tmp_path / f"{column}.jsonl").write_text(json.dumps(row))
        given = f"algo=distill_offline teacher.path={llama} data.path=ROWS/{column}.jsonl {setting}"
        setups.append(setup_on_rows(llama, tmp_path, given))
    plain, *prompted = setups
    for setup in prompted:
        assert 402 <= setup.workload.own_prompts.longest <= 402 + 10  # with the template's own
        assert step_speed(setup).seconds > step_speed(plain).seconds
        assert setup.workload.own_prompts.work > 402 / 4
        assert peak_memory(setup).parts["activations"] >= 402 * 2 * 32 * 4 > peak_memory(plain).parts["activations"]


def test_an_engine_that_only_evaluates_has_its_share_of_the_gpu(llama, tmp_path):
    settings = "algo=sft data.path=ROWS/completions.jsonl data.eval_path.own=ROWS/prompts.jsonl generation=vllm"
    settings += f" generation.gpu_memory_utilization=0.5 eval.sets.own.rewards=['{tiny.__file__}:tiny_reward']"
    for length in ("generation.max_new_tokens=4", "task.tokens=64"):
        assert peak_memory(setup_on_rows(llama, tmp_path, f"{settings} {length}")).parts["generation"] == 40 * GIB


@pytest.mark.slow
def test_an_episode_is_planned_at_its_whole_length_and_not_at_one_calls(plan):
    settings = "generation=vllm_server algo=grpo algo.num_generations=2 task.tokens=40001 generation.max_new_tokens="
    episodes, samples = (
        find(plan("8b", own, "task.gpus=1 train.micro_tokens=40001"), "sp=none", "zero=stage3")
        for own in (f"{settings}512 env=agent env.function=agent.py:agent data.path=rows.jsonl", f"{settings}40000")
    )
    assert episodes["parts"] == samples["parts"]
