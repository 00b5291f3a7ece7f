"""`task=export`: saves a checkpoint, or merges an adapter, as a model that transformers loads, on one CPU process."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from framework.checkpoint.folders import MANIFEST, is_vacant, promote, staging
from framework.checkpoint.identity import weights_digest
from framework.checkpoint.migrate import note_tokens_added_by_runs, unstored_vocabulary
from framework.checkpoint.store import Checkpoint, first_intact, named, restored_vocabulary
from framework.checkpoint.tensors import WEIGHT, StoredTensors, shapes_of
from framework.config import Config
from framework.config.model import ModelConfig, PeftConfig, ZeroConfig
from framework.errors import UserError
from framework.model.export import adapter_loading, export, saves_adapter
from framework.model.runner import ModelRunner
from framework.model.source import ModelSource
from framework.parallel.mesh import Mesh, RankGroup
from framework.report.model_card import CARD, card
from framework.report.run_folder import RunFolder
from framework.system.disk import writing
from framework.system.libraries import quiet_weight_bars
from framework.system.model_files import expanded
from framework.system.terminal import say
from framework.tasks import resume
from framework.training.job import TrainerSpec
from framework.training.models import load_policy


def run(config: Config) -> None:
    quiet_weight_bars()
    given, model = config.task.checkpoint, config.model
    if given is not None and not Path(expanded(given), "adapter_config.json").is_file():
        _export_checkpoint(config, named(given, "task.checkpoint"))
    elif given is not None:
        if model.path != ModelConfig.path:
            raise UserError(f"task.checkpoint={given} is an adapter, which names its own base; remove model.path")
        _merge(replace(config, model=replace(model, path=given)))
    elif paths := resume.candidates(config):
        _export_checkpoint(config, paths)
    elif model.path != ModelConfig.path and not config.run.dir and ModelSource.describe(model).adapter:
        _merge(config)
    else:
        raise UserError(
            f"run.dir={config.run_dir} holds no checkpoint; name a run, a checkpoint or an adapter's folder with "
            "task.checkpoint"
        )


def _export_checkpoint(config: Config, paths: Sequence[Path]) -> None:
    checkpoint = first_intact(paths, RankGroup(), say)
    home = checkpoint.run_folder or (config.run_dir if config.run.dir else Path())
    output, spec = _output(config, RunFolder(home).exported(checkpoint.step)), _spec_of(checkpoint, config)
    policy = load_policy(spec, Mesh(torch.device("cpu")), checkpoint.shapes)
    checkpoint.check_base(spec.config, lambda: weights_digest(spec.source))
    trained = policy.module.trained_parameters()
    checkpoint.check_shapes(shapes_of(trained))
    tensors = StoredTensors(checkpoint.tensor_files)
    for name, parameter in trained.items():
        tensors.read_into(parameter.detach().view(-1), WEIGHT, name)
    settings = None  # a script's do not say what it trained on
    with suppress(UserError):  # nor need an earlier release's make a command of today's
        if checkpoint.run_folder and RunFolder(checkpoint.run_folder).identity():
            settings = Config.from_dict(checkpoint.manifest["config"])
    _save(policy, spec, output, card(spec, {"Steps": f"{checkpoint.step:,}"}, settings))
    say(f"saved step {checkpoint.step} as {output}")
    if saves_adapter(spec.source, spec.config.peft):
        say(f"it is an adapter; load it with\n{adapter_loading(str(output), spec.source)}")


def _merge(config: Config) -> None:
    """Saves the adapter at `model.path` merged into its base, in bfloat16 if the base is stored so."""
    folder, model = Path(expanded(config.model.path)), config.model
    output = _output(config, Path(f"{folder.resolve() if folder.is_dir() else folder.name}-merged"))
    source = ModelSource.describe(model)
    assert source.stored_adapter is not None
    if model.dtype == "auto" and source.config.dtype == torch.bfloat16:
        model = replace(model, dtype="bfloat16")
    whole = replace(config, model=model, peft=PeftConfig(), zero=ZeroConfig())  # whatever a run's own file shards
    spec = TrainerSpec.load(whole, source.stores_classifier or source.stored_adapter.is_classifier)
    _save(load_policy(spec, Mesh(torch.device("cpu"))), spec, output, card(spec, {}, None))
    say(f"saved {config.model.path}, merged into its base, as {output}")


def _output(config: Config, default: Path) -> Path:
    if not is_vacant(output := Path(config.task.output or default).expanduser().resolve()):
        raise UserError(f"{output} exists already; give a new folder as task.output")
    return output


def _save(policy: ModelRunner, spec: TrainerSpec, output: Path, text: str) -> None:
    with writing(output):
        export(policy, spec.vocabulary, new := staging(output), spec.config.peft.merge)
        (new / CARD).write_text(text, encoding="utf-8")
        promote(output, new)


def _spec_of(checkpoint: Checkpoint, asked: Config) -> TrainerSpec:
    """The checkpoint's model. The user may say where the model is now, and choose its dtype."""
    saved = Config.from_dict({group: checkpoint.manifest["config"][group] for group in ("model", "peft", "data")})
    model = saved.model if asked.model.path == ModelConfig.path else asked.model
    revision = asked.model.revision or (saved.model.revision if model.path == saved.model.path else None)
    dtype = checkpoint.manifest["dtype"] if asked.model.dtype == "auto" else asked.model.dtype
    config = replace(
        saved,
        model=replace(saved.model, path=model.path, revision=revision, dtype=dtype),
        peft=replace(saved.peft, merge=saved.peft.merge or asked.peft.merge),
    )
    if (stored := checkpoint.manifest["vocabulary"]) is not None:
        vocabulary = restored_vocabulary(stored, config.model.pinned_path, config.data)
    else:
        vocabulary = unstored_vocabulary(checkpoint.path / MANIFEST, config.model.pinned_path, config.data, asked.data)
    source = ModelSource.describe(config.model)
    note_tokens_added_by_runs(vocabulary, config.model.path)
    source = source.as_classifier() if checkpoint.manifest["classifier"] else source
    return TrainerSpec(config, source, vocabulary)
