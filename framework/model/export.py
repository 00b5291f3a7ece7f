"""Writes a model as `from_pretrained` and vLLM load it. Rank 0 holds one file's worth of weights at a time."""

import copy
import itertools
import json
import shutil
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from framework.config.model import PeftConfig
from framework.data.tokenize.vocabulary import Vocabulary, with_score_padding
from framework.errors import UserError
from framework.model.adapter import TRAINED, is_tied, set_tying, stock_modules
from framework.model.loading import unloaded_weights
from framework.model.runner import ModelRunner
from framework.model.source import ModelSource
from framework.model.stored import drop_quantization, quantization_of
from framework.model.zero3 import converting_by_full_shapes
from framework.system.disk import share_like_folder
from framework.system.model_files import fetch_file, split_revision

_ONE_FILE, _FILE_BYTES = "model.safetensors", 4 * 2**30
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def export(policy: ModelRunner, vocabulary: Vocabulary, folder: Path, merge: bool = False) -> None:
    """Saves the policy and its tokenizer in the place of `folder`, which callers stage and promote. Collective."""
    if policy.source.classifier:  # an adapter's folder could not tell the stock class its outputs or its padding
        merge, vocabulary = True, with_score_padding(vocabulary)
    as_adapter = policy.adapter is not None and not merge
    if policy.mesh.rank == 0:
        try:
            shutil.rmtree(folder, ignore_errors=True)  # what a kill has left
            folder.mkdir(parents=True)
            _write(policy, vocabulary, folder, as_adapter)
        except BaseException:  # on a full disk, half of a model would take the room that a restart needs
            shutil.rmtree(folder, ignore_errors=True)
            raise
    elif as_adapter:
        save_adapter(policy, folder)
    else:
        for _ in policy.weights():
            pass
    policy.mesh.world.barrier()


def _write(policy: ModelRunner, vocabulary: Vocabulary, folder: Path, as_adapter: bool) -> None:
    """Rank 0's part of an export. Weights that transformers does not load pass through unchanged."""
    if as_adapter:
        save_adapter(policy, folder)
    else:
        unloaded = unloaded_weights(policy.model, policy.source, policy.dtype)
        write_weights(itertools.chain(_file_weights(policy), unloaded), folder)
        _stock_config(policy, vocabulary).save_pretrained(folder)
    vocabulary.tokenizer.save_pretrained(folder)
    generation = copy.deepcopy(getattr(policy.model, "generation_config", None)) or GenerationConfig()
    generation.eos_token_id = _stop_setting(vocabulary)
    generation.to_json_file(folder / "generation_config.json")
    if _is_multimodal(policy.source):
        _copy_processor(policy.source.path, folder)
    if vocabulary.pictures is not None:
        vocabulary.pictures.save_changes(folder)


def _is_multimodal(source: ModelSource) -> bool:
    return source.config is not source.text_config


def saves_adapter(source: ModelSource, peft: PeftConfig) -> bool:
    """Whether an export holds an adapter, and not a whole model."""
    return peft.name != "none" and not (peft.merge or source.classifier)


def adapter_loading(folder: str, source: ModelSource) -> str:
    """Python that loads a saved adapter. On their own, PEFT and transformers give it the base model's stop tokens."""
    # The class for causal models would load some families without their tower, and so under other names.
    loader = "AutoPeftModel" if _is_multimodal(source) else "AutoPeftModelForCausalLM"
    method = quantization_of(source.config).get("quant_method", "")
    settings = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}.get(method)
    imported, given = (f", {settings}", f", quantization_config={settings}(dequantize=True)") if settings else ("", "")
    return (
        f"from peft import {loader}\n"
        f"from transformers import GenerationConfig{imported}\n"
        f"folder = {folder!r}\n"
        "stops = GenerationConfig.from_pretrained(folder)  # or the base model's stop tokens would be used\n"
        f"model = {loader}.from_pretrained(folder, generation_config=stops{given})"
    )


def _portable(model: str) -> tuple[str, str | None]:
    """A model's name and revision for use elsewhere. A folder of the hub's cache is that hub model at its commit."""
    name, revision = split_revision(model)
    if not (folder := Path(name).resolve()).is_dir():
        return name, revision
    if folder.match("models--*/snapshots/*") and folder.parents[2] == Path(constants.HF_HUB_CACHE).resolve():
        return folder.parents[1].name.removeprefix("models--").replace("--", "/"), folder.name
    return str(folder), None


def save_adapter(policy: ModelRunner, folder: Path) -> None:
    """Saves the adapter as PEFT loads it. Collective; rank 0 writes."""
    assert policy.adapter is not None
    weights = policy.adapter.weights()
    if policy.mesh.rank == 0:
        config = copy.deepcopy(policy.adapter.wrapper.peft_config[TRAINED])
        config.base_model_name_or_path, config.revision = _portable(policy.source.path)
        config.inference_mode = True
        stock = None
        if _is_multimodal(policy.source):  # PEFT has no task for these, and finds their class by its name
            config.task_type = None
            stock = {"base_model_class": type(policy.model).__name__, "parent_library": type(policy.model).__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=stock)
        _save(weights, folder / "adapter_model.safetensors")


def checkpoint_weights(policy: ModelRunner, only: Container[str] | None = None) -> Iterator[dict[str, Tensor]]:
    """The weights for a generation engine that has loaded the policy's base model, as that model's files name them.

    `only` picks parameters by their names in the stock model. Buffers always come.
    """
    if getattr(policy.source.config, "tie_word_embeddings", False) and not is_tied(policy.model):
        raise UserError(
            f"the LM head and the embeddings differ in the policy, but an engine that loads {policy.source.path} ties "
            "them; use generation=local, or start from the model that a run saves with peft=none or peft.merge=true"
        )
    return _file_weights(policy, only)


def _file_weights(policy: ModelRunner, only: Container[str] | None = None) -> Iterator[dict[str, Tensor]]:
    """The weights under the names and in the shapes of the model's files: experts are fused only in memory."""
    model = policy.model
    for bucket in policy.weights(only):
        with converting_by_full_shapes():
            stored = revert_weight_conversion(model, bucket)
        yield stored
    buffers = {
        prefix + name: buffer
        for prefix, module, _ in stock_modules(model)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    if buffers:
        yield revert_weight_conversion(model, buffers)


def write_weights(buckets: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Streams weights into safetensors files, which are named at the end, once their number is known."""
    files: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        _save(waiting, folder / f"{len(files)}.part")
        files.append(list(waiting))
        waiting.clear()

    for bucket in buckets:
        if total - written >= _FILE_BYTES:
            flush()
            written = total
        # Copied, because the pieces of a fused weight are views of one another's storage.
        waiting |= {k: v.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in bucket.items()}
        total += sum(tensor.nbytes for tensor in bucket.values())
    flush()

    count = len(files)
    names = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [_ONE_FILE]
    for number, name in enumerate(names):
        (folder / f"{number}.part").rename(folder / name)
    if count > 1:
        weight_map = {weight: name for name, weights in zip(names, files, strict=True) for weight in weights}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{_ONE_FILE}.index.json").write_text(json.dumps(index, indent=2))


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    share_like_folder(file)


def _stock_config(policy: ModelRunner, vocabulary: Vocabulary) -> Any:
    """The config to save. It is the source's, with what training may have changed: the vocabulary and its ends."""
    config = copy.deepcopy(policy.source.config)
    drop_quantization(config)
    text = config.get_text_config()
    config.architectures = [type(policy.model).__name__]
    config.dtype = text.dtype = policy.dtype
    text.vocab_size = policy.model.config.get_text_config().vocab_size
    set_tying(config, is_tied(policy.model))
    if policy.source.classifier:
        config.pad_token_id = text.pad_token_id = vocabulary.tokenizer.pad_token_id
        config.score_at_eos = True  # for the reward `reward_model`
    declared = getattr(text, "eos_token_id", None)
    if not set(vocabulary.stop_ids) <= set(declared if isinstance(declared, list) else [declared]):
        text.eos_token_id = _stop_setting(vocabulary)
    return config


def _stop_setting(vocabulary: Vocabulary) -> int | list[int]:
    return vocabulary.stop_ids[0] if len(vocabulary.stop_ids) == 1 else list(vocabulary.stop_ids)


def _copy_processor(path: str, folder: Path) -> None:
    """Copies the settings of a multimodal model's processor. Its chat template is the one saved with the tokenizer."""
    for name in PROCESSOR_FILES:
        try:
            found = fetch_file(path, name)
        except OSError:  # a model need not have each, and a hub that fails must not cost the trained weights
            continue
        settings = {key: value for key, value in json.loads(found.read_bytes()).items() if key != "chat_template"}
        (folder / name).write_text(json.dumps(settings, indent=2))
