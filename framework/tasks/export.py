"""`task=export`: saves a checkpoint as a model that transformers loads, on the CPU of one process."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from framework.checkpoint.folders import is_vacant
from framework.checkpoint.identity import weights_digest
from framework.checkpoint.migrate import note_tokens_added_by_runs
from framework.checkpoint.store import MANIFEST, Checkpoint, first_intact, named, restored_vocabulary
from framework.checkpoint.tensors import WEIGHT, StoredTensors, shapes_of
from framework.config import Config
from framework.config.model import ModelConfig
from framework.data.tokenize.vocabulary import Vocabulary, load_vocabulary
from framework.errors import UserError
from framework.model.export import adapter_loading, export, saves_adapter
from framework.model.source import ModelSource
from framework.parallel.mesh import Mesh, RankGroup
from framework.report.run_folder import RunFolder
from framework.system.disk import writing
from framework.system.libraries import quiet_weight_bars
from framework.system.redaction import lost_keys, marked, may_equal
from framework.system.terminal import say
from framework.tasks import resume
from framework.tasks.resume import data_digest
from framework.training.job import TrainerSpec
from framework.training.models import load_policy

_GROUPS = ("model", "peft", "data")
_OF_THE_VOCABULARY = ("chat_template", "special_tokens", "eos_token")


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
        say(f"it is an adapter; load it with\n{adapter_loading(str(output))}")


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
    vocabulary, source = _vocabulary(checkpoint, config, asked), ModelSource.describe(config.model)
    note_tokens_added_by_runs(vocabulary, config.model.path)
    source = source.as_classifier() if checkpoint.manifest.get("classifier") else source
    return TrainerSpec(config, source, vocabulary)


def _saved_settings(checkpoint: Checkpoint, asked: Config) -> Config:
    """The checkpoint's settings that shape an export. One that was stored redacted must be given again."""
    first_release = "vocabulary" not in checkpoint.manifest
    stored = marked({group: checkpoint.manifest["config"][group] for group in _GROUPS}, texts_too=first_release)
    given = asked.to_dict()
    for key in lost_keys(stored):
        group, name = key.split(".")[:2]
        if group == "data" and not (first_release and name in _OF_THE_VOCABULARY):
            continue
        value = given[group][name]
        moved = key == "model.path" and value != ModelConfig.path
        if not (moved or may_equal(stored[group][name], value)) or lost_keys({group: {name: value}}):
            raise UserError(f"{checkpoint.path} holds {key} only with a part redacted; give it as the run had it")
        stored[group][name] = value
    return Config.from_dict(stored)


def _vocabulary(checkpoint: Checkpoint, config: Config, asked: Config) -> Vocabulary:
    """The vocabulary that the run trained with. Of a template's file, the first release stored only the name."""
    if "vocabulary" in checkpoint.manifest:
        return restored_vocabulary(checkpoint.manifest["vocabulary"], config.model.pinned_path, config.data)
    data = config.data
    if data.chat_template is not None and not re.search(r"\{[{%]", data.chat_template):
        if asked.data.chat_template in (None, data.chat_template):
            _check_unedited(Path(data.chat_template).expanduser(), checkpoint, config)
        else:
            data = replace(data, chat_template=asked.data.chat_template)
    return load_vocabulary(config.model.pinned_path, data)


def _check_unedited(template: Path, checkpoint: Checkpoint, config: Config) -> None:
    """Raises UserError if the file is newer than the checkpoint, and no longer gives the tokens that were trained."""
    if template.is_file() and template.stat().st_mtime > (checkpoint.path / MANIFEST).stat().st_mtime:
        run = replace(Config.from_dict(checkpoint.manifest["config"]), model=config.model)
        trained_on = checkpoint.manifest["contents"]["data."]
        if data_digest(run, say, trained_on) != trained_on:
            raise UserError(
                f"{template} has been written since {checkpoint.path} was saved; put the template that was trained "
                "with into another file, and give that as data.chat_template"
            )
