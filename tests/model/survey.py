"""Classes every causal model type in the installed transformers, by a shrunken twin of its default config.

    python -m tests.model.survey [TYPE...]
    python -m tests.model.survey pictures [TYPE...]    # see survey_pictures.py

- exact: start-up accepts it, and on a deep forest its log-probs and gradient are its stock class's to 1e-4;
- refused: start-up stops with a message;
- not built: no twin can be made of its default config that the stock class itself can run.

Anything else is a fault, and the exit status is 1. With no types, it rewrites its table in docs/.
"""

import importlib
import multiprocessing
import re
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from framework.config import registry
from framework.config.model import ModelConfig, PeftConfig
from framework.errors import UserError, first_line
from framework.model.attention import as_stock
from framework.model.selfcheck import build_twin, check_against_stock
from framework.model.source import ModelSource
from framework.planning.shape import ModelShape
from framework.system.libraries import quiet_libraries
from framework.training.kernel_choice import _shapes
from tests.model import in_a_pack

DOCS = Path(__file__).parents[2] / "docs"
CLASSES = "exact", "refused", "not built"
_LAYERS = 6  # enough for each kind of layer to appear
# Shorter than the forest's paths.
SHORT = {"sliding_window": 5, "attention_chunk_size": 7, "floor_scale": 3, "index_topk": 8, "indexer_budget": 8}
SHORT |= {"index_kpool": 2, "indexer_n_heads": 16, "window_size": 5, "sliding_window_size": 5}
# For default configs that leave out what a model needs.
MISSING = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
MISSING |= {"n_shared_experts": 1, "indexer_budget": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1}
MISSING |= {"indexer_head_dim": 256, "indexer_compress_ratio": 2}


def verdict(model_type, pictures=False):
    """The type's class, or "fault", and the reason."""
    quiet_libraries()
    torch.set_num_threads(1)
    try:
        return _of_pictures().verdict(model_type) if pictures else _verdict(model_type)
    except UserError as refusal:
        return "not built" if "no model can be built" in str(refusal) else "refused", str(refusal)
    except Exception:
        return "fault", traceback.format_exc(limit=-2)


def _of_pictures():
    return importlib.import_module("tests.model.survey_pictures")  # which imports this module


def _verdict(model_type):
    try:
        candidates = list(_sources(model_type))
    except Exception as error:
        return "not built", first_line(error)
    for source in candidates:
        try:
            twin = build_twin(source)
            with as_stock(twin.model), twin.frozen():
                twin.forward(torch.arange(4, 20)[None], None, None, torch.arange(16))
            break
        except UserError:
            raise
        except Exception as error:
            failure = first_line(error)
    else:
        candidates[-1].skeleton()  # which may refuse it from its config alone
        return "not built", failure
    twin.source.skeleton()
    check_against_stock(twin)
    ModelShape.of(twin.source, PeftConfig())
    _shapes(twin.source, torch.float32)
    # A near tie may send a token to another expert in one draw. A fault shows in every draw.
    errors = (max(in_a_pack.errors(twin, seed=seed)) for seed in range(3))
    return ("exact", "") if any((last := error) <= 1e-4 for error in errors) else ("fault", f"off by {last:.2g}")


def _sources(model_type):
    """The default config with short windows: with few layers if it allows that, and with all."""
    config = AutoConfig.for_model(model_type)
    text = config.get_text_config().to_dict()
    short = {name: value for name, value in SHORT.items() if type(text.get(name)) is int and text[name]}
    short |= {name: value for name, value in MISSING.items() if text.get(name, 0) is None}
    if model_type == "lfm2_moe":
        short["layer_types"] = ["conv", "full_attention"] * (text["num_hidden_layers"] // 2)
    layers, fewer = text.get("num_hidden_layers") or 0, {"num_hidden_layers": _LAYERS}
    fewer |= {name: value[:_LAYERS] for name, value in text.items() if type(value) is list and len(value) == layers}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for overrides in [short | fewer] * (layers > _LAYERS):
            try:
                yield ModelSource.describe(ModelConfig(path=folder, config_overrides=overrides))
            except UserError:
                continue
        yield ModelSource.describe(ModelConfig(path=folder, config_overrides=short))


def _table(found):
    lines = [f"| In transformers {transformers.__version__} | Model types |", "|---|---|"]
    for name in CLASSES:
        types = [model_type for model_type, (kind, _) in found.items() if kind == name]
        lines.append(f"| {len(types)} {name} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main():
    pictures = sys.argv[1:2] == ["pictures"]
    given, page = sys.argv[1 + pictures :], DOCS / ("pictures.md" if pictures else "parallelism.md")
    known = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *registry.installed("models")} - {"default"}
    types, found = given or sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if pictures else known), {}
    if pictures:
        _of_pictures()  # once, for all forks
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=20) as pool:
        for model_type, result in zip(types, pool.imap(partial(verdict, pictures=pictures), types), strict=True):
            found[model_type] = result
            print(model_type, *result, sep=": ", flush=True)
    if faults := [model_type for model_type, (kind, _) in found.items() if kind not in CLASSES]:
        sys.exit(f"faults: {' '.join(faults)}")
    if not given:
        page.write_text(re.sub(r"^\| In transformers .*\n(\|.*\n)+", _table(found), page.read_text(), flags=re.M))


if __name__ == "__main__":
    main()
