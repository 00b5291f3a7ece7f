"""The name of a run's default folder, which a later release must work out just as an earlier one did.

The name holds a hash of the settings that differ from their defaults, so a new key renames nothing until a user changes
it. A key's default is what the chosen option's file in `conf/` gives it, or else its field's.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

Settings = Mapping[str, Any]  # under dotted keys

# The first release did not look at the option files, so these keys count even with the value that their file gives.
# The tables describe that release, and never change.
_COUNTED_IN_ANY_FILE = (
    *("optim.lr", "zero.stage", "train.batch_size", "model.gradient_checkpointing"),
    *("generation.max_new_tokens", "reward.functions"),
)
_CLIPPED = "beta use_bias_correction_kl epsilon epsilon_high scale_rewards"
_COUNTED_IN_FILE = {
    "algo/cpo": "beta label_smoothing cpo_alpha",
    "algo/dapo": f"{_CLIPPED} mask_truncated_completions soft_punish_cache dynamic_sampling_rounds",
    "algo/dpo": "beta label_smoothing rpo_alpha",
    "algo/dr_grpo": _CLIPPED,
    "algo/grpo": _CLIPPED,
    "algo/gspo": _CLIPPED,
    "algo/ipo": "beta",
    "algo/kto": "beta desirable_weight undesirable_weight",
    "algo/orpo": "beta",
    "algo/rloo": "beta epsilon epsilon_high normalize_advantages num_generations",
    "algo/sft": "completion_only_loss",
    "algo/simpo": "beta simpo_gamma label_smoothing cpo_alpha",
    "generation/local": "max_batch_tokens gather_weights",
    "generation/vllm": "gpu_memory_utilization max_model_len tensor_parallel_size sleep engine_args",
    "sampler/weighted": "weights",
}
# `sampler.name=mine.py:mine` changes only the name in the group's default option, and keeps that file's other keys.
_BENEATH_A_PLUGIN = {"sampler": "shuffled", "collator": "tree", "optim": "adamw"}


def folder_name(algo: str, settings: Settings, defaults: Settings) -> str:
    """`<algo>-<hash>`, from the settings that name the folder."""
    changed = {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}
    return f"{algo}-{hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:10]}"


def later_defaults(settings: Settings) -> dict[str, Any]:
    """The values that the chosen built-in options give to keys that they did not have in the first release."""
    defaults: dict[str, Any] = {}
    for group, option, values in _chosen_files(settings):
        counted = (f"{group}.{key}" for key in ("name", *_COUNTED_IN_FILE.get(f"{group}/{option}", "").split()))
        left_out = {*counted, *_COUNTED_IN_ANY_FILE}
        defaults |= {key: value for key, value in values.items() if key not in left_out}
    return defaults


def file_defaults(settings: Settings) -> dict[str, Any]:
    """The values that the chosen built-in options give to all of their keys."""
    return {key: value for _, _, values in _chosen_files(settings) for key, value in values.items()}


def _chosen_files(settings: Settings) -> Iterator[tuple[str, str, Settings]]:
    """Each group, its option, and that option's values."""
    no_data = settings["data.path"] is None and settings["data.eval_path"] is None
    on_demo = no_data and settings["task.name"] != "plan"
    groups = dict.fromkeys(key.partition(".")[0] for key in settings)
    for group in sorted(groups, key=lambda group: group == "algo"):  # an algorithm's file overrides the others'
        option = f"stage{settings['zero.stage']}" if group == "zero" else settings.get(f"{group}.name", "default")
        if not option_file(group, option):
            option = _BENEATH_A_PLUGIN.get(group, option)
        values = option_file(group, option)
        yield group, option, {key: _resolved(value, settings, on_demo) for key, value in values.items()}


def is_later_key(group: str, option: str, name: str) -> bool:
    """Whether a key has been added to one of the first release's options since."""
    first = _COUNTED_IN_FILE.get(f"{group}/{option}")
    return first is not None and name not in first.split() and f"{group}.{name}" in option_file(group, option)


@cache
def option_file(group: str, option: str) -> Settings:
    """The keys of `conf/<group>/<option>.yaml` and of the files that it builds on; none for a user's own plugin."""
    file = files("framework.conf") / group / f"{option}.yaml"
    if not (option.isidentifier() and file.is_file()):
        return {}
    text = file.read_text("utf-8")
    values = yaml.safe_load(text)
    bases = [name for name in values.pop("defaults", ()) if isinstance(name, str)]
    groups = values if text.startswith("# @package _global_") else {group: values}
    own = {f"{name}.{key}": value for name, section in groups.items() for key, value in section.items()}
    return {key: value for base in bases for key, value in option_file(group, base).items()} | own


def _resolved(value: Any, settings: Settings, on_demo: bool) -> Any:
    """The value of `${group.key}` or `${demo:a,b}`; any other as it is."""
    if isinstance(value, str) and value.startswith("${") and value[2:-1] in settings:
        return settings[value[2:-1]]
    found = re.fullmatch(r"\$\{demo:(\[.*?\]|[^,]*),(.*)\}", value) if isinstance(value, str) else None
    return yaml.safe_load(found[1 if on_demo else 2]) if found else value
