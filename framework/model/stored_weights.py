"""A model's weights as its files hold them, and the refusals of weights that do not fit."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from framework.errors import UserError, first_line
from framework.system.model_files import fetch_file


def stored_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(file, framework="pt") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}


def weight_files(key: str, path: str) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """The file and the shape of each weight in a folder's safetensors. It is empty for any other kind of model."""
    try:
        files = _files(Path(path), "model.safetensors")
        return {name: (file, shape) for file in files for name, shape in stored_shapes(file).items()}
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise unreadable_weights(key, path, error) from error


def stored_names(key: str, path: str) -> dict[str, Path]:
    """The file of each weight of a model that has been loaded, in the format that transformers prefers."""
    folder = fetch_file(path, "config.json").parent
    found = {name: file for name, (file, _) in weight_files(key, str(folder)).items()}
    return found or {
        name: file for file in _files(folder, "pytorch_model.bin") for name in load_state_dict(file, "meta")
    }


def read_weights(key: str, files: Mapping[str, Path]) -> Iterator[dict[str, Tensor]]:
    """These weights as they are stored, one at a time."""
    for file in sorted(set(files.values())):
        names = [name for name in files if files[name] == file]
        try:
            if file.suffix == ".safetensors":
                with safe_open(file, framework="pt") as tensors:
                    yield from ({name: tensors.get_tensor(name)} for name in names)
            else:
                mapped = load_state_dict(file)
                yield from ({name: mapped[name]} for name in names)
        except (OSError, SafetensorError) as error:
            raise unreadable_weights(key, str(file), error) from error


def _files(folder: Path, name: str) -> list[Path]:
    """The file of this name, or else the shards that its index lists."""
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values() if index.is_file() else ()
    return [folder / shard for shard in sorted(set(shards))]


def check_fit(key: str, path: str, skeleton: nn.Module) -> None:
    """Raises UserError if a weight in the folder has another size than the config gives it. Nothing is allocated."""
    stored = weight_files(key, path)
    for name, parameter in skeleton.named_parameters():
        # Some families' weights are transposed as they load.
        if name in stored and math.prod(shape := stored[name][1]) != parameter.numel():
            raise misfit(key, path, other_shape(name, shape, parameter.shape))


def check_tie(key: str, path: str, model: Any) -> None:
    """Raises UserError if a model was loaded with its head tied, though its files have another.

    Transformers leaves such a head untied, but under ZeRO-3 it compares two empty tensors.
    """
    stored = weight_files(key, str(fetch_file(path, "config.json").parent))
    head = model.get_output_embeddings().weight
    names = [name for name, value in model.named_parameters(remove_duplicate=False) if value is head and name in stored]
    if len(names) < 2:
        return
    with safe_open(stored[names[0]][0], framework="pt") as one, safe_open(stored[names[1]][0], framework="pt") as other:
        if not one.get_tensor(names[0]).equal(other.get_tensor(names[1])):
            raise UserError(
                f"{key}={path} ties its LM head to its embeddings by its config, but stores another; set "
                "model.config_overrides.tie_word_embeddings=false"
            )


def other_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> str:
    return f"{name} is {list(stored)} in its files, and {list(wanted)} by its config"


def misfit(key: str, path: str, found: str) -> UserError:
    return UserError(
        f"{key}={path} has weights that do not fit its config: {found}; check its config.json, and take any change "
        "of size out of model.config_overrides"
    )


def unreadable_weights(key: str, where: str, error: Exception) -> UserError:
    return UserError(f"{key}: the weights in {where} cannot be read ({first_line(error)}); copy or download them again")
