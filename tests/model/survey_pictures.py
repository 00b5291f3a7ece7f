"""Classes every image-text type in the installed transformers, by a shrunken model with its own processor.

    python -m tests.model.survey pictures [TYPE...]

- exact: the checks accept it, and in a tree with two pictures its log-probs and gradient are its stock class's to 1e-4;
- refused: start-up or the first picture stops with a message;
- not built: no model and processor can be made of its defaults that the stock classes themselves can run.

Some types have an image processor only for torchvision, and are not built without it. The table in docs/pictures.md
is made with it.
"""

import inspect
import io
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES, _load_class_with_fallback

from framework.config.data import DataConfig
from framework.config.model import ModelConfig
from framework.data.read.raw_row import BadRow
from framework.data.tokenize.pictures import PictureProcessor, _processor_class
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError, first_line
from framework.model.attention import as_stock, register
from framework.model.head import LOGP, ReadOut
from framework.model.runner import ModelRunner, ModelWithHead
from framework.model.selfcheck import _narrow, _tame_scores, check_against_stock, check_pictures
from framework.model.source import ModelSource
from framework.model.tower import Tower, tower_parameters
from framework.parallel.forest import Forest, Segment
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Pack, Variant
from framework.testing.tiny import tiny_tokenizer
from tests.model.survey import MISSING, SHORT
from tests.vision_models import VISION_FAMILIES, tiny_picture, tiny_vision_model

_LAYERS, _MOST_PARAMETERS, _MOST_TOKENS = 4, 60_000_000, 4000
# For every part but the language model.
_SMALL = {
    r"^(vision_|projection_|projector_|merged_)?hidden_size$|^(embed_dim|d_model|mlp_dim|base_channels)$": 32,
    r"intermediate_size$|_ffn_dim$": 32,
    r"heads$|^(depth|num_hidden_layers|encoder_layers|resampler_depth)$": 2,
    r"head_dim$": 16,
}
_LISTS = {"deepstack_visual_indexes": [0, 1], "fullatt_block_indexes": [1], "global_attn_indexes": [1]}
# The type whose processor its checkpoints name.
_PROCESSOR_OF = {"cosmos3_omni": "qwen3_vl", "qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v"}
_PROCESSOR_OF |= {"glmga": "glm46v", "qwen2_5_omni_thinker": "qwen2_5_omni", "qwen3_omni_moe_thinker": "qwen3_omni_moe"}
_GLM = {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}
_UNIFIED = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
_LLAMA4 = {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
_WIDE_HEADS = {"text_config": {"head_dim": 128, "hidden_size": 128}, "vision_config": {"out_hidden_size": 128}}
# Where the defaults do not fit one another: for the config, the processor and the image processor.
_HINTS = {
    "aya_vision": ({}, {"img_size": 56, "patch_size": 28}, {}),
    "internvl": ({}, {"image_seq_length": 4}, {}),
    "qwen2_vl": ({"vision_config": {"hidden_size": 256}}, {}, {}),
    "qianfan_ocr": ({}, {"image_seq_length": 4}, {}),
    "idefics2": ({"perceiver_config": {"resampler_n_latents": 4}}, {"image_seq_len": 4}, {"do_image_splitting": True}),
    "aria": ({"projector_patch_to_query_dict": {900: 4}}, {"size_conversion": {490: 4, 980: 4}}, {}),
    "gemma4_unified": ({"vision_config": _UNIFIED}, {}, {"pooling_kernel_size": 2, "max_soft_tokens": 70}),
    "granite_docling": ({}, {"image_seq_len": 1}, {}),
    "janus": ({"vision_config": {"projection_dim": 256}}, {}, {}),
    "llava_onevision1_5": ({}, {}, {"temporal_patch_size": 1}),
    "llama4": ({"vision_config": _LLAMA4}, {}, {}),
    "muse_glimmer": ({"out_hidden_size": 128}, {}, {}),
    "ovis2": ({}, {"image_seq_length": 16}, {}),
    "qwen2_5_omni_thinker": ({"vision_start_token_id": 0}, {}, {}),
    "video_llava": ({}, {}, {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}),
    "vipllava": ({"vision_feature_layer": [-2, 0]}, {}, {}),
    "qwen3_omni_moe_thinker": (_WIDE_HEADS | {"vision_start_token_id": 0}, {}, {}),
    "glm4v_moe": (_WIDE_HEADS, {}, {}),
    **dict.fromkeys(["glm46v", "glm4v", "glmga"], (_GLM, {}, {})),
}


class NotBuilt(Exception):
    """The stock classes cannot run what was made of the defaults."""


def verdict(model_type):
    """The type's class and the reason, unless it is refused with a UserError."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _verdict(model_type, Path(folder))
        except NotBuilt as failure:
            return "not built", str(failure)
        except BadRow as refusal:
            return "refused", str(refusal)


def _verdict(model_type, folder):
    if model_type in VISION_FAMILIES:
        tiny_vision_model(folder, model_type)
    else:
        _stock(_write_config, model_type, folder)
    try:
        source = _describe(folder)
        policy = _stock(_build, source)
    except NotBuilt:
        AutoConfig.for_model(model_type).save_pretrained(folder)
        _describe(folder)  # which may refuse it from its config alone
        raise
    check_against_stock(policy)
    if model_type not in VISION_FAMILIES:
        _stock(_write_processor, model_type, folder, policy.model.config)
    processor = load_vocabulary(str(folder), DataConfig()).pictures
    if processor and tower_parameters(policy.model, source.family):
        policy.tower = policy.module.tower = Tower(policy.model, source.family, processor, torch.float32)
        processor.read(tiny_picture(0, 150, 70))
        try:
            paths = _stock(_paths, policy, processor)
        except NotBuilt:
            with suppress(UserError):  # anything else is a fault
                check_pictures(policy, policy)
            raise
    check_pictures(policy, policy)
    error, note = max(_errors(policy, *paths)), "" if processor.takes_several else "one picture in a text"
    return ("exact", note) if error <= 1e-4 else ("fault", f"off by {error:.2g}")


def _stock(function, *arguments):
    try:
        return function(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise NotBuilt(f"{function.__name__}: {first_line(error)}") from error


def _describe(folder):
    try:
        source = ModelSource.describe(ModelConfig(path=str(folder)))
        source.skeleton()
    except UserError as refusal:
        if re.search(r"no model can be built|cannot be read|KeyError: '(?!longrein)", str(refusal)):
            raise NotBuilt(str(refusal)) from refusal
        raise
    return source


def _write_config(model_type, folder):
    config = AutoConfig.for_model(model_type)
    values, own = config.to_dict(), config.get_text_config()
    text = values.get("text_config") or values
    text |= {name: value for name, value in SHORT.items() if type(text.get(name)) is int and text[name]}
    text |= {name: value for name, value in MISSING.items() if text.get(name, 0) is None}
    if getattr(own, "is_heterogeneous", False):
        _narrow(text, own.per_layer_config[0])
    elif hasattr(own, "hidden_size"):
        _fewer_layers(text, _LAYERS)
        _narrow(text, own)
    text |= {name: 1 for name in ("bos_token_id", "eos_token_id") if name in text}
    if text is not values:
        _shrink(values, text.get("hidden_size"))
    _merge(values, _HINTS.get(model_type, [{}])[0])
    type(config).from_dict(values).save_pretrained(folder)


def _fewer_layers(values, count):
    for key in {"num_hidden_layers", "depth"} & values.keys():
        layers = values[key] or 0
        values |= {name: own[:count] for name, own in values.items() if type(own) is list and len(own) == layers}
        values[key] = min(layers, count)


def _shrink(values, width):
    """Makes the parts beside the language model small, and a tile 4 patches wide."""
    _fewer_layers(values, 2)
    for name, value in values.items():
        if isinstance(value, dict) and name != "text_config":
            _shrink(value, width)
        elif name in ("out_hidden_size", "text_hidden_size", "adapter_out_dim"):
            values[name] = width
        elif name in _LISTS:
            values[name] = _LISTS[name]
        elif type(value) is int:
            values[name] = min([value, *(size for key, size in _SMALL.items() if re.search(key, str(name)))])
    if values.get("image_size") and values.get("patch_size"):
        values["image_size"] = (4 * np.ones_like(values["image_size"]) * values["patch_size"]).tolist()
    if "image_grid_pinpoints" in values:
        side = values["vision_config"]["image_size"]
        values["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]


def _merge(values, changes):
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _merge(values[name], value)
        else:
            values[name] = value


def _build(source):
    if sum(parameter.numel() for parameter in source.base_skeleton().parameters()) > _MOST_PARAMETERS:
        raise ValueError("it would be too large")
    torch.manual_seed(0)
    model = source.model_class.from_config(source.config, attn_implementation=register(), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.requires_grad_().parameters():  # each must matter, whatever the family starts it at
            if parameter.ndim > 1:
                parameter.normal_(
                    std=0.5 * max(*parameter.shape[-2:], parameter[0].numel() * (parameter.ndim > 3)) ** -0.5
                )
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        _tame_scores(source.family.body(model))
        source.family.prepare(model)
        module = ModelWithHead(model, source.family, None, 256).eval()
        with as_stock(model):
            module(torch.arange(4, 20)[None], None, None, torch.arange(16))
    return ModelRunner(module, source, None, Mesh(torch.device("cpu")), torch.float32)


def _write_processor(model_type, folder, config):
    """Writes a tokenizer with each token that the processor's source names, and gives `config` their ids."""
    kin, (_, own, of_images) = _PROCESSOR_OF.get(model_type, model_type), _HINTS.get(model_type, ({}, {}, {}))
    kind, tokenizer, vision = _processor_class(None, kin), tiny_tokenizer(), getattr(config, "vision_config", config)
    code = Path(inspect.getfile(kind.__init__.__code__)).read_text()
    named = {name: f"<{name}>" for name in re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', code)}
    named = {name: token for name, token in named.items() if name[:3] not in ("pad", "eos", "unk")}
    written = re.findall(r'"(<[^" {}]+>|\[[A-Z_]+\]|\|[A-Z]+\||\]<\]\w+\[>\[)"', code)
    ids = [name for name in config.to_dict() if re.search(r"(?<![be]os)(?<!pad)_token_(id|index)$", name)]
    tokenizer.add_tokens([*named.values(), *written, *(f"<{name}>" for name in ids)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | named))

    patch = int(np.ravel(getattr(vision, "patch_size", 16))[0])
    side, backends = 4 * patch, IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or IMAGE_PROCESSOR_MAPPING_NAMES[kin]
    images = _load_class_with_fallback(backends, "pil")
    if images is None:
        raise ImportError("its image processor needs torchvision")
    sizes = {"height": side, "width": side, "shortest_edge": side, "longest_edge": 2 * side}
    sizes |= {"max_height": 2 * side, "max_width": 2 * side}
    if hasattr(images, "merge_size"):  # they then count pixels
        sizes |= {"shortest_edge": side**2, "longest_edge": 5 * side**2}
    small = {name: {key: sizes[key] for key in getattr(images, name, None) or ()} for name in ("size", "crop_size")}
    small |= {"patch_size": patch, "max_patches": 4, "crop_to_patches": True, "image_seq_length": 16}
    small |= {name: getattr(vision, name, None) for name in ("temporal_patch_size",)}
    small |= {"image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None)}
    small = {name: value for name, value in small.items() if value and hasattr(images, name)}
    small |= {"image_processor_type": images.__name__.removesuffix("Pil")}
    (folder / "preprocessor_config.json").write_text(json.dumps(small | of_images))
    settings = {"processor_class": kind.__name__, "patch_size": patch, "num_image_tokens": 16}
    settings |= {"num_additional_image_tokens": int("clip" in vision.model_type)}
    settings |= {"vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", "default")}
    settings |= {"spatial_merge_size": getattr(config, "spatial_merge_size", 1)} | own
    (folder / "processor_config.json").write_text(json.dumps(settings))

    tokenizer = load_vocabulary(str(folder), DataConfig()).tokenizer
    ours = PictureProcessor(str(folder), tokenizer, settings, model_type, 0, (), None, 0, False)
    for name in ids:
        token = getattr(ours.processor, name.rpartition("_")[0], None)
        setattr(config, name, tokenizer.convert_tokens_to_ids(token if isinstance(token, str) else f"<{name}>"))
        if name.startswith("image_token"):  # the one that a picture has most of
            with suppress(AttributeError, LookupError, ValueError):  # which must then come back as a refusal
                made = ours.in_a_text([Image.new("RGB", (side, side))])["input_ids"][0]
                setattr(config, name, int(made[made >= len(tiny_tokenizer())].mode()[0]))
    config.save_pretrained(folder)


def _paths(policy, processor):
    """Three texts, the pictures of each, and the stock class's ids and logits. A trunk's picture is in two of them."""
    files = [tiny_picture(0, 150, 70), tiny_picture(1, 90, 200)]
    config, tokenizer, results = policy.model.config, processor.tokenizer, []
    frame = [getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end")]  # which a template writes
    shown = processor.token.join(tokenizer.decode([own]) if own else "" for own in frame)
    texts = [f"ab{shown}cd 12{shown * processor.takes_several}34", f"ab{shown}cd efg", f"5{shown}678"]
    pictures = [files[: 1 + processor.takes_several], files[:1], files[1:]]
    for text, own in zip(texts, pictures, strict=True):
        images = [[Image.open(io.BytesIO(file)) for file in own]]
        given = dict(processor.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
        ids, given = given["input_ids"][0], policy.tower.on_device(given, policy.mesh.device)
        if len(ids) > _MOST_TOKENS:
            raise ValueError("its pictures would be too large")
        with as_stock(policy.model):
            results.append((ids, policy.model(**given, use_cache=False).logits[0]))
    return texts, pictures, results


def _errors(policy, texts, files, results):
    """The relative errors of the log-probs in one tree, less their mean, and of the tower's and the rest's gradient."""
    processor, rows, streams, shown = policy.tower.processor, [], [], {}
    for text, own, (stock_ids, _) in zip(texts, files, results, strict=True):
        pictures = [processor.read(file) for file in own]
        text = processor.expanded(text, [picture.size for picture in pictures])
        rows.append(torch.tensor(processor.tokenizer.encode(text, add_special_tokens=False)))
        streams.append(processor.inputs(rows[-1].numpy(), pictures))
        shown |= {picture.key: picture for picture in pictures}
        assert rows[-1].equal(stock_ids), "its ids are not the processor's"
    trunk = len(rows[1]) - len("efg")
    first, second, size = np.cumsum([len(rows[0]), len("efg"), len(rows[2])]).tolist()
    forest = Forest((Segment(0, trunk), Segment(trunk, first, 0), Segment(first, second, 0), Segment(second, size)))

    def joined(parts):
        return torch.cat([torch.as_tensor(part) for part in (parts[0], parts[1][trunk:], parts[2])])

    targets, draw = torch.cat([torch.arange(first), torch.arange(trunk), torch.arange(first, size)]), torch.Generator()
    labels, upstream = torch.randint(44, targets.shape, generator=draw), torch.randn(len(targets), generator=draw)
    inputs = {name: joined([own[name] for own in streams]) for name in streams[0]}
    positions = forest.positions(torch.arange(size))
    pack = Pack(joined(rows), positions, forest, targets, labels, inputs=inputs, pictures=shown)
    logp = policy.read(policy.shard(pack, Variant(), policy.mesh), ReadOut())[:, LOGP]
    stock = torch.cat([logits for _, logits in results]).log_softmax(1).gather(1, labels[:, None])[:, 0]
    yield ((logp - stock).norm() / (stock - stock.mean()).norm()).item()
    weights, tower = list(policy.module.trained_parameters().values()), set(policy.tower.weights)
    gradients = [torch.autograd.grad(out, weights, upstream, materialize_grads=True) for out in (logp, stock)]
    for seeing in (True, False):
        ours, theirs = (
            torch.cat([one.flatten() for one, weight in zip(own, weights, strict=True) if (weight in tower) == seeing])
            for own in gradients
        )
        yield ((ours - theirs).norm() / theirs.norm()).nan_to_num(1).item()
