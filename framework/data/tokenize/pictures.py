"""The model's own processor, for one picture at a time: the tokens that it becomes, and the pixels that a tower takes.

A picture passes through the chat template in three steps, so that all else sees only text:

    message    What is <mark of a picture>?        `read_messages` puts a mark where the picture's part was
    rendered   User: What is <a><image><image><z>?  `Template` gives the template a part, and expands what it writes
    stream     0 0 0 0 (key, 0) (key, 1) 0 0        `inputs` gives the placeholders to the pictures in order
"""

import copy
import importlib.util
import inspect
import itertools
import json
import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from framework.data.example import Example, Ids, Inputs, token_keys
from framework.data.picture import PICTURE, Picture, key_of, reference
from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.messages import Message
from framework.data.rows.pictures import as_parts, file_of, held, loaded, mark_of, marks_in, stamp, upright_size
from framework.data.rows.shapes import Row
from framework.data.trie import common_length
from framework.errors import UserError, first_line
from framework.system.model_files import split_revision

if TYPE_CHECKING:
    from torch import Tensor

# SmolVLM's processor is Idefics3's with video added, for which alone it needs another package.
_SAME_FOR_PICTURES = {"SmolVLMProcessor": "Idefics3Processor"}
# For a picture's tokens alone: no costly arithmetic, and no torch, whose threads a forked worker lacks.
_CHEAPLY: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "resample": 0, "return_tensors": "np"}
_LARGE_WIDTH = 560
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Expansion(NamedTuple):
    """What a picture of some size becomes in a text."""

    text: str
    ids: tuple[int, ...]
    grid: tuple[int, ...]


@dataclass(eq=False)
class PictureProcessor:
    """Reads pictures, and gives their tokens and pixels. The processor itself is loaded for the first picture."""

    home: str  # the model's folder or hub id
    tokenizer: Any
    settings: dict[str, Any]  # the processor's files, merged
    model_type: str
    placeholder_id: int
    reserved_ids: tuple[int, ...]  # the placeholders of pictures and other media, which no text or sample may hold
    template: str | None  # a chat template that only the processor has
    max_pixels: int
    fetch: bool  # whether remote URLs are fetched
    overrides: Mapping[str, Any] = field(default_factory=dict)  # data.processor_kwargs
    _expansions: dict[tuple[int, int], Expansion] = field(default_factory=dict)  # by size
    _distinct: dict[Expansion, Expansion] = field(default_factory=dict)  # so that thousands of sizes share a few

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "processor"}

    def read(self, value: Any, folder: Path | None = Path()) -> Picture:
        """The picture in a path, bytes, a URL, a PIL image or a content part. Raises BadRow with the cause.

        A relative path starts from `folder`. Give None for a value that must not name a file, such as a request's.
        """
        content, path = loaded(value, folder, self.fetch)
        name = "a picture" if path is None else f"the picture {quoted(held(value))}"
        size = upright_size(content, self.max_pixels, name)
        _, ids, grid = self.expansion(size)
        return Picture(key_of(content), path or content, ids.count(self.placeholder_id), grid, size)

    def pixels(self, picture: Picture) -> "dict[str, Tensor]":
        """What the processor gives the model for this one picture, as a batch of one."""
        made = self.in_a_text([picture.open()])
        if (tokens := int((made["input_ids"] == self.placeholder_id).sum())) != picture.tokens:
            raise UserError(
                f"the processor of {self.home} made {tokens} tokens of a picture, and {picture.tokens} of another of "
                "the same size; such a model cannot be trained on pictures"
            )
        return {name: value for name, value in made.items() if name not in _OF_THE_TEXT}

    def sequence(self, picture: Picture) -> list[int]:
        """The ids that the processor makes of a picture: its placeholders, and what it puts around and between them."""
        return list(self.expansion(picture.size).ids)

    def inputs(self, ids: Ids | Sequence[int], pictures: Sequence[Picture]) -> Inputs:
        """The input streams of a text's `ids`, whose placeholders are those of the first of `pictures`, in order."""
        places = np.flatnonzero(np.asarray(ids) == self.placeholder_id)
        if not pictures or not len(places):
            return {}
        counts = [picture.tokens for picture in pictures]
        if len(places) > counts[0] and len(counts) > 1 and not self.takes_several:
            raise BadRow("this model's processor treats a picture otherwise beside another; give a text only one")
        if len(places) not in np.cumsum(counts):
            raise BadRow(f"the text has {len(places)} placeholders, which do not fit its {len(pictures)} pictures")
        stream = np.zeros((len(ids), 2), np.int64)
        stream[places, 0] = np.repeat([picture.key for picture in pictures], counts)[: len(places)]
        stream[places, 1] = np.concatenate([np.arange(count) for count in counts])[: len(places)]
        return {PICTURE: stream}

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """What a picture of this size becomes. The processor is asked once, with a blank."""
        from PIL import Image

        if size not in self._expansions:
            picture = f"picture of {size[0]} x {size[1]} pixels"
            if size[0] * size[1] > self.max_pixels:
                raise BadRow(f"a {picture} is over data.max_pixels={self.max_pixels}")
            try:
                made = self.in_a_text([Image.new("RGB", size)], **_CHEAPLY)
            except (ValueError, ArithmeticError) as error:
                raise BadRow(f"the model takes no {picture} ({first_line(error)})") from None
            except (AttributeError, LookupError, TypeError) as error:
                cause = first_line(error)
                raise UserError(f"the processor of {self.home} takes no picture in a text ({cause})") from error
            ids = made["input_ids"][0].tolist()
            text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if self.placeholder_id not in ids or self.tokenizer.encode(text, add_special_tokens=False) != ids:
                raise UserError(f"the processor of {self.home} gives a picture no placeholders that a text can hold")
            grid = made["image_grid_thw"][0].tolist() if "image_grid_thw" in made else ()
            found = Expansion(text, tuple(ids), tuple(grid))
            self._expansions[size] = self._distinct.setdefault(found, found)
        return self._expansions[size]

    def expanded(self, text: str, sizes: Sequence[tuple[int, int]]) -> str:
        """What a chat template wrote for pictures of these sizes, with the tokens of each in its place."""
        first, *others = text.split(self.token)
        if len(others) != len(sizes):
            raise BadRow(
                f"the chat template writes {self.token} {len(others)} times for {len(sizes)} pictures; move them to "
                "a user's message, or set data.chat_template to one that has a place for them"
            )
        return first + "".join(self.expansion(size).text + rest for size, rest in zip(sizes, others, strict=True))

    @property
    def token(self) -> str:
        """What a chat template writes for a picture, and the processor expands."""
        return str(self.processor.image_token)

    @cached_property
    def takes_several(self) -> bool:
        """Whether a picture is the same beside others as alone. LLaVA-OneVision's has tiles only when it is alone."""
        from PIL import Image

        return self.agrees([Image.new("RGB", self.large_size)] * 2, self.token * 2)

    def agrees(self, images: Sequence[Any], text: str) -> bool:
        """Whether `expanded` gives a text with these PIL images the ids that the processor itself does."""
        ours = self.tokenizer.encode(self.expanded(text, [image.size for image in images]), add_special_tokens=False)
        return bool(ours == self.in_a_text(images, text, **_CHEAPLY)["input_ids"][0].tolist())

    @property
    def large_size(self) -> tuple[int, int]:
        """The size of a picture for checks, which any processor that has tiles cuts into some."""
        width = min(_LARGE_WIDTH, math.isqrt(self.max_pixels // 2))
        return width, 2 * width

    def in_a_text(self, images: Sequence[Any], text: str | None = None, **options: Any) -> "Mapping[str, Tensor]":
        """All that the processor itself makes of PIL images in a text, which by default is one `token`."""
        of_images = {key: value for key, value in self.overrides.items() if key in self._image_keys}
        options = of_images | {"return_tensors": "pt"} | options
        return self.processor(text=[text or self.token], images=[list(images)], add_special_tokens=False, **options)

    def save_changes(self, folder: Path) -> None:
        """Writes into a folder with copies of the processor's files what makes it do as this one does."""
        if self.template:
            (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.template}))
        if self.overrides:
            self.processor.image_processor.save_pretrained(folder)
            file = folder / "processor_config.json"
            own = json.loads(file.read_text()) if file.exists() else {}
            own |= {key: value for key, value in self.overrides.items() if key not in self._image_keys}
            own |= {"image_processor": self.processor.image_processor.to_dict()} if "image_processor" in own else {}
            file.write_text(json.dumps(own, indent=2))

    @property
    def _image_keys(self) -> Collection[str]:
        return set(self.processor.image_processor.valid_kwargs.__annotations__)

    @cached_property
    def processor(self) -> Any:
        """The model's processor, with Pillow as its back end so that every machine makes the same pixels.

        It has no part for video or sound, since those need libraries that pictures do not.
        """
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        name, revision = split_revision(self.home)
        try:
            stock = _processor_class(self.settings.get("processor_class"), self.model_type)
            lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
            parts = dict.fromkeys(stock.get_attributes())
            parts["tokenizer"] = copy.deepcopy(self.tokenizer)  # some processors add tokens
            taken = set(inspect.signature(stock.__init__).parameters) - {"self", "kwargs", "chat_template", *parts}
            of_images = {key: value for key, value in self.overrides.items() if key not in taken}
            parts["image_processor"] = images = AutoImageProcessor.from_pretrained(
                name, revision=revision, backend="pil", trust_remote_code=False, **copy.deepcopy(of_images)
            )
            own = stock.get_processor_dict(name, revision=revision)[0] | dict(self.overrides)
            processor = lenient(**{key: value for key, value in own.items() if key in taken} | parts)
        except Exception as error:  # each processor raises its own kinds
            raise UserError(f"the processor of {self.home} does not load ({first_line(error)})") from error
        known = taken | set(images.valid_kwargs.__annotations__) - {"return_tensors"}
        if unknown := sorted(self.overrides.keys() - known):
            raise UserError(
                f"data.processor_kwargs.{unknown[0]} is no setting of the processor of {self.home}; "
                f"use one of {', '.join(sorted(known))}"
            )
        return processor


class Album:
    """The pictures of one row or episode. With it, messages become ids, input streams and pictures:

        album = Album(vocabulary.pictures, known=example.pictures)
        messages = read_messages(given, "messages", set(), album.mark)
        ids = text.ids(template.render([letters.message(message) for message in messages], prompt=True))
        inputs, pictures = album.inputs(ids, messages), album.pictures

    Relative paths start from `folder`. With none, no file is read.
    """

    def __init__(
        self, processor: PictureProcessor | None, folder: Path | None = None, known: Mapping[int, Picture] | None = None
    ) -> None:
        self._processor, self._folder = processor, folder
        self.pictures = dict(known or {})
        self.files: dict[str, str] = {}  # the stamp of each file that was asked for, even in vain

    def mark(self, value: Any) -> str:
        """Reads a picture, and gives the text that stands for it in a message. Raises BadRow with the cause."""
        if self._processor is None:
            raise BadRow(
                "model.path takes no pictures; choose a vision-language model whose folder has its processor's files"
            )
        if isinstance(value, str) and value.startswith(reference("")):
            return mark_of(self._known(value.partition(":")[2]))
        if self._folder and (file := file_of(value, self._folder)):
            self.files[str(file)] = stamp(file)
        picture = self._processor.read(value, self._folder)
        return mark_of(self.pictures.setdefault(picture.key, picture))

    def shown(self, messages: Iterable[Message]) -> list[Picture]:
        """The pictures that are marked in `messages`, in order."""
        return [self._known(str(key)) for key, _ in marks_in(messages)]

    def inputs(self, ids: Ids | Sequence[int], messages: Iterable[Message]) -> Inputs:
        """The input streams of the ids of `messages`, or of their start."""
        return self._processor.inputs(ids, self.shown(messages)) if self._processor else {}

    def attached(self, example: Example, row: Row) -> Example:
        """The example of `row`, with its pictures and their input stream."""
        given = [{"content": row.pictures}] if row.form == "ids" else row.prompt
        sides: list[list[Message]] = [side if row.form == "chat" else [] for side in row.sides]
        pairs = zip(example.continuations, itertools.cycle(sides))  # one side may have become several sequences
        streams = [self.inputs(np.concatenate([example.prompt, c.ids]), [*given, *side]) for c, side in pairs]
        streams = streams or [self.inputs(example.prompt, given)]
        tokens = sum(picture.tokens for picture in self.shown(given))
        if all(tokens > (np.count_nonzero(own[PICTURE][:, 0]) if own else 0) for own in streams) and row.form == "ids":
            raise BadRow(f"the row's pictures take {tokens} placeholders, and its ids have fewer; expand them")

        def within(inputs: Inputs, part: slice) -> Inputs:
            return {name: values[part].copy() for name, values in inputs.items() if values[part].any()}

        # Pictures of one size have the same ids, so the sequences may part sooner than their ids do.
        size, continuations = len(example.prompt), []
        keys = [token_keys(example.prompt, within(own, slice(size))) for own in streams]
        end = min(common_length(keys[0], other) for other in keys)
        for c, own in zip(example.continuations, streams, strict=False):
            if own and own[PICTURE][size:, 0][c.trained].any():
                raise BadRow("a picture's placeholder is trained; mask it, or move it into the prompt")
            ids, trained = np.concatenate([example.prompt[end:], c.ids]), np.pad(c.trained, (size - end, 0))
            continuations.append(replace(c, ids=ids, trained=trained, inputs=within(own, slice(end, None))))
        example = replace(example, prompt=example.prompt[:end], inputs=within(streams[0], slice(end)))
        return replace(example, continuations=tuple(continuations), pictures=self.pictures)

    def _known(self, key: str) -> Picture:
        if not key.isdecimal() or int(key) not in self.pictures:
            raise BadRow(f"{quoted(reference(key))} is none of this row's pictures")
        return self.pictures[int(key)]


def with_parts(message: Message) -> Message:
    """A standard message as users' code gets it: a picture is a part as OpenAI has it, with the URL `picture:KEY`."""
    if not any(marks_in([message])):
        return message
    parts = as_parts(message["content"], lambda key: {"type": "image_url", "image_url": {"url": reference(key)}})
    return message | {"content": parts}


def _processor_class(name: str | None, model_type: str) -> Any:
    """The class from its own module. transformers hides some from its top level if torchvision is missing."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = name or PROCESSOR_MAPPING_NAMES[model_type]
    name = _SAME_FOR_PICTURES.get(name, name)
    for family in (family for family, own in PROCESSOR_MAPPING_NAMES.items() if own == name):
        package = model_type_to_module_name(family)
        module = f"transformers.models.{package}.{{}}_{package}".format
        if not importlib.util.find_spec(module("processing")):
            continue
        try:
            return getattr(importlib.import_module(module("processing")), name)
        except ImportError:  # Pixtral's takes one function from the back end for torchvision, and Pillow's has it too
            sys.modules[module("image_processing")] = importlib.import_module(module("image_processing_pil"))
            try:
                return getattr(importlib.import_module(module("processing")), name)
            finally:
                del sys.modules[module("image_processing")]
    raise LookupError(f"transformers has no {name}")
