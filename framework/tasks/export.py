"""`task=export`: saves a checkpoint as a model that transformers loads, on the CPU of one process."""

from dataclasses import replace
from pathlib import Path

import torch

from framework.checkpoint.folders import MANIFEST, is_vacant
from framework.checkpoint.identity import weights_digest
from framework.checkpoint.migrate import note_tokens_added_by_runs, unstored_vocabulary
from framework.checkpoint.store import Checkpoint, first_intact, named, restored_vocabulary
from framework.checkpoint.tensors import WEIGHT, StoredTensors, shapes_of
from framework.config import Config
from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.model.export import adapter_loading, export, saves_adapter
from framework.model.source import ModelSource
from framework.parallel.mesh import Mesh, RankGroup
from framework.report.run_folder import RunFolder
from framework.system.disk import writing
from framework.system.libraries import quiet_weight_bars
from framework.system.redaction import lost_keys, may_equal
from framework.system.terminal import say
from framework.tasks import resume
from framework.training.job import TrainerSpec
from framework.training.models import load_policy

_GROUPS = ("model", "peft", "data")


def run(config: Config) -> None:
    if config.task.checkpoint is not None:
        paths = named(config.task.checkpoint, "task.checkpoint")
    elif not (paths := resume.candidates(config)):
        raise UserError(f"run.dir={config.run_dir} holds no checkpoint; name the run with run.dir or task.checkpoint")
    checkpoint = first_intact(paths, RankGroup(), say)
    home = checkpoint.run_folder or (config.run_dir if config.run.dir else Path())
    output = Path(config.task.output or RunFolder(home).exported(checkpoint.step)).expanduser().resolve()
    if not is_vacant(output):
        raise UserError(f"{output} exists already; give a new folder as task.output")

    spec = _spec_of(checkpoint, config)
    quiet_weight_bars()
    policy = load_policy(spec, Mesh(torch.device("cpu")), checkpoint.shapes)
    checkpoint.check_base(spec.config, lambda: weights_digest(spec.source))
    trained = policy.module.trained_parameters()
    checkpoint.check_shapes(shapes_of(trained))
    tensors = StoredTensors(checkpoint.tensor_files)
    for name, parameter in trained.items():
        tensors.read_into(parameter.detach().view(-1), WEIGHT, name)
    with writing(output):
        export(policy, spec.vocabulary, output, spec.config.peft.merge)
    say(f"saved step {checkpoint.step} as {output}")
    if saves_adapter(spec.source, spec.config.peft):
        say(f"it is an adapter; load it with\n{adapter_loading(str(output), spec.source)}")


def _spec_of(checkpoint: Checkpoint, asked: Config) -> TrainerSpec:
    """The checkpoint's model. The user may say where the model is now, and choose its dtype."""
    saved = _saved_settings(checkpoint, asked)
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


def _saved_settings(checkpoint: Checkpoint, asked: Config) -> Config:
    """The checkpoint's settings that shape an export. One that was stored redacted must be given again."""
    stored, given = {group: dict(checkpoint.manifest["config"][group]) for group in _GROUPS}, asked.to_dict()
    for key in lost_keys(stored | {"data": {}}):  # the vocabulary is stored apart
        group, name = key.split(".")[:2]
        value = given[group][name]
        moved = key == "model.path" and value != ModelConfig.path
        if not (moved or may_equal(stored[group][name], value)) or lost_keys({group: {name: value}}):
            raise UserError(f"{checkpoint.path} holds {key} only with a part redacted; give it as the run had it")
        stored[group][name] = value
    return Config.from_dict(stored)
