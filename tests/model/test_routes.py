"""Every route that loads an adapter gives the log-probs that stock PEFT gives, or refuses it and says what to do."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig

from framework.checkpoint.tensors import Partition
from framework.cli.compose import compose
from framework.errors import UserError
from framework.model.export import checkpoint_weights, export, write_weights
from framework.model.head import LOGP, ReadOut
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Pack, Shard, Variant
from framework.tasks import export as export_task
from framework.tasks.preflight import check_job
from framework.testing import tiny_model, tiny_rows, train
from framework.training import models
from framework.training.following import Follower, lagging_weights
from framework.training.job import load_job
from framework_plugins.generation.vllm import client
from tests import reference
from tests.model import adapters
from tests.model.adapters import KINDS

CPU = Mesh(torch.device("cpu"))


class Case:
    """An adapter on disk, and the log-probs that it had in PEFT before it was saved."""

    def __init__(self, name, folder):
        self.folder, self.path, self.rows = folder, folder / "adapter", KINDS[name].rows
        self.ids = torch.tensor([*range(4, 20), 44 if self.rows else 43, 5, 6, 9])
        self.expected = self.of_stock(adapters.build(name, folder))

    def job(self, *overrides):
        return job_for(self.path, self.folder, *overrides)

    def of_stock(self, model):
        with torch.no_grad():
            logits = model(input_ids=self.ids[None]).logits[0, :-1]
        return logits.log_softmax(1).gather(1, self.ids[1:, None])[:, 0]

    def of_ours(self, runner):
        places = torch.arange(len(self.ids))
        pack = Pack(self.ids, places, Forest((Segment(0, len(places), ROOT),)), places[:-1], self.ids[1:])
        with runner.frozen():
            return runner.read(Shard.of(pack, Variant(), CPU), ReadOut())[:, LOGP]

    def of_saved(self, folder):
        """What stock transformers or PEFT makes of a folder that we saved."""
        if not (folder / "adapter_config.json").exists():
            model = reference.load(folder)
            tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
            assert AutoConfig.from_pretrained(folder).tie_word_embeddings == tied, "vLLM goes by the config"
            return self.of_stock(model)
        base = reference.load(self.folder / "base")
        base.resize_token_embeddings(self.rows, mean_resizing=False)
        return self.of_stock(PeftModel.from_pretrained(base, folder))


def job_for(model, folder, *overrides):
    data = folder / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("pairs")))
    config = compose([f"model.path='{model}'", f"data.path='{data}'", "model.dtype=float32", *overrides])
    return load_job(config, quiet=True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda name: Case(name, tmp_path_factory.mktemp("adapter")))


def folded(case, _):
    """peft=none, in training and in task=eval."""
    return case.of_ours(models.load_policy(case.job("algo=cpo"), CPU))


def folded_and_saved(case, folder):
    job = case.job("algo=cpo")
    export(models.load_policy(job, CPU), job.vocabulary, folder)
    return case.of_saved(folder)


def as_reference_path(case, _):
    job = case.job("peft=lora", f"reference.path='{case.path}'")
    return case.of_ours(models._load(job, job.reference_source(), job.config.model, models.PeftConfig(), CPU))


def continued(case, _):
    return case.of_ours(models.load_policy(case.job("algo=cpo", "peft=lora"), CPU))


def as_starting_reference(case, _):
    policy = models.load_policy(job := case.job("peft=lora"), CPU)
    trained = policy.module.trained_parameters()
    start = lagging_weights(job, policy, Partition(trained, torch.optim.SGD(trained.values()), None, 0, CPU.world))
    torch.testing.assert_close(case.of_ours(policy), case.expected, atol=1e-4, rtol=0)
    adapters.move(policy.module)
    assert not torch.allclose(case.of_ours(policy), case.expected, atol=1e-2)
    return case.of_ours(Follower(policy, start["reference"]))


def saved_again(case, folder, merge=False):
    job = case.job("algo=cpo", "peft=lora")
    export(models.load_policy(job, CPU), job.vocabulary, folder, merge)
    return case.of_saved(folder)


def merged(case, folder):
    return saved_again(case, folder, merge=True)


def sent_to_an_engine(case, folder):
    buckets = checkpoint_weights(models.load_policy(case.job("algo=cpo", "peft=lora"), CPU))
    config = AutoConfig.from_pretrained(case.folder / "base")
    config.vocab_size = case.rows or config.vocab_size
    config.save_pretrained(folder)
    write_weights(buckets, folder)
    return case.of_saved(folder)


FOLDING, KEEPING = (folded, folded_and_saved, as_reference_path), (continued, as_starting_reference, saved_again)
MERGING = (merged, sent_to_an_engine)
REFUSED = {
    "tied ends, trained apart": {sent_to_an_engine: "use generation=local"},
    "on a tied head": dict.fromkeys((*FOLDING, *MERGING), "keep it an adapter"),
    "token indices, tied": dict.fromkeys((*KEEPING, *MERGING), "use peft=none"),
    "lora's biases": dict.fromkeys(MERGING, "merge it with PEFT"),
    "dora": dict.fromkeys(MERGING, "merge it with PEFT"),
    "alora": dict.fromkeys((*FOLDING, *KEEPING, *MERGING), "use a plain LoRA"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_route_gives_what_peft_gives_or_refuses(cases, tmp_path, kind):
    case = cases(kind)
    for route in (*FOLDING, *KEEPING, *MERGING):
        if remedy := REFUSED.get(kind, {}).get(route):
            with pytest.raises(UserError, match=remedy):
                route(case, tmp_path / route.__name__)
        else:
            found = route(case, tmp_path / route.__name__)
            assert torch.allclose(found, case.expected, atol=1e-4, rtol=0), route.__name__


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "peft"), [("added tokens, tied", "none"), ("on head and embeddings", "lora")])
def test_under_zero3_a_run_that_does_not_move_saves_and_exports_the_same_model(ranks, cases, tmp_path, kind, peft):
    case = cases(kind)
    settings = f"peft={peft}", "zero=stage3", "optim.lr=0", f"reference.path='{case.path}'"
    update = train(ranks(2), case.path, tiny_rows("pairs"), tmp_path, *settings)
    assert update.metrics[0]["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    export_task.run(compose(["task=export", f"run.dir='{tmp_path / 'run'}'", f"task.output='{tmp_path / 'out'}'"]))
    for saved in (tmp_path / "run/final", tmp_path / "out"):
        torch.testing.assert_close(case.of_saved(saved), case.expected, atol=1e-4, rtol=0)
        assert len({file.stat().st_mode for file in saved.iterdir()}) == 1, "some files are private"


@pytest.mark.parametrize("kind", ["dora", "token indices"])
def test_under_zero3_an_adapter_that_needs_whole_weights_is_refused_before_they_load(cases, kind):
    with pytest.raises(UserError, match="use zero=stage2"):
        models.load_policy(cases(kind).job("peft=lora", "zero=stage3"), CPU)


def test_tokens_can_be_added_to_a_merged_adapter_that_added_its_own(cases):
    case = cases("added tokens, tied")
    model = models.load_policy(case.job("data.special_tokens=['<more>']"), CPU).model
    trained = PeftModel.from_pretrained(_resized(case), case.path).merge_and_unload()
    for ours, theirs in ((model.lm_head, trained.lm_head), (model.model.embed_tokens, trained.model.embed_tokens)):
        torch.testing.assert_close(ours.weight, torch.cat([theirs.weight, theirs.weight.mean(0, keepdim=True)]))


def _resized(case):
    base = reference.load(case.folder / "base")
    base.resize_token_embeddings(case.rows, mean_resizing=False)
    return base


@pytest.mark.slow
def test_a_run_that_adds_tokens_with_lora_on_the_head_has_its_own_loss_in_task_eval(ranks, tmp_path):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True)
    rows = [{"messages": [{"role": "user", "content": "who"}, {"role": "assistant", "content": "<plan>it is me"}]}]
    settings = "peft=lora", "peft.target_modules=[q_proj,lm_head]", "data.special_tokens=['<plan>']"
    own = train(ranks(1), model, rows, tmp_path, "algo=sft", *settings, f"data.eval_path={tmp_path / 'rows.jsonl'}")
    assert own.metrics[-1]["eval/loss"] < own.metrics[-2]["loss"] - 0.1
    again = train(ranks(1), tmp_path / "run/final", rows, tmp_path / "whole", "algo=sft")
    assert again.metrics[0]["loss"] == pytest.approx(own.metrics[-1]["eval/loss"], rel=1e-5)
    ranks(1).run(_evaluate, tmp_path)
    scored = json.loads((tmp_path / "eval/eval.jsonl").read_text())
    assert scored["eval/loss"] == pytest.approx(own.metrics[-1]["eval/loss"], rel=1e-5)


def _evaluate(folder):
    from framework.tasks.rank import checked_job, run_connected

    paths = f"model.path='{folder / 'run/final'}'", f"data.path='{folder / 'rows.jsonl'}'", f"run.dir='{folder}/eval'"
    run_connected(checked_job(compose(["task=eval", "algo=sft", *paths]), 1, quiet=True), CPU.device)


@pytest.mark.parametrize(
    ("change", "said"),
    [({"target_modules": ["q_proj"]}, r"v_proj\.lora_A.* would be left out"), ({"r": 8}, "does not fit .*mismatch")],
)
def test_an_adapter_whose_settings_do_not_fit_its_tensors_is_refused(cases, tmp_path, change, said):
    file = shutil.copytree(cases("plain").path, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=said):
        models.load_policy(job_for(file.parent, tmp_path), CPU)


@pytest.mark.parametrize(
    ("name", "text"), [("adapter_config.json", "{"), ("config.json", '{"model_type": "llama", "hidden_size": "wide"}')]
)
def test_a_damaged_config_is_named_and_not_blamed_on_the_tokenizer(cases, tmp_path, name, text):
    folder = cases("plain").folder / ("base" if name == "config.json" else "adapter")
    (shutil.copytree(folder, tmp_path / "copy") / name).write_text(text)
    with pytest.raises(UserError, match=f"^model.path: {name} of .* cannot be read"):
        check_job(job_for(tmp_path / "copy", tmp_path))


@pytest.mark.parametrize("kind", ["plain", "all biases", "lora's biases", "padded, ends untrained"])
def test_a_server_is_sent_the_adapter_alone_only_if_that_is_all_of_the_policy(cases, kind):
    policy = models.load_policy(cases(kind).job("algo=cpo", "peft=lora"), CPU)
    server = SimpleNamespace(lora_rank=16, version=client.AS_LOADED)
    assert (client.ServerInfo.adapter_obstacle(server, policy) is None) == (kind == "plain")
