"""The tokenizer that a run trains with and saves: the model's own, with the user's template and tokens.

It also holds what is saved with the tokenizer: which tokens users have added, and for a reward model, its padding and
the settings that its rows were rendered with.
"""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from framework.config.data import DataConfig
from framework.data.read.raw_row import is_hub_id
from framework.data.tokenize.pictures import PictureProcessor
from framework.data.tokenize.template import Template
from framework.errors import UserError, first_line
from framework.system.model_files import at_revision, expanded, find_file, split_revision

# Keys of ours in tokenizer_config.json.
ADDED = "longrein_added"  # the tokens that users have added, which a tokenizer marks as special just as its model's own
SCORING = "longrein_scoring"  # how a reward model's rows were rendered

_HUB_REMEDY = "its spelling, the connection and HF_HUB_OFFLINE, or run `hf auth login` if it is private"
_RESERVED = ("image", "video", "audio", "boi")  # the placeholders that a config names; Gemma 3 expands the last


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, with the tokens that stop a generation and those that the user has added."""

    tokenizer: Any  # a transformers tokenizer, with the user's template and added tokens applied
    stop_ids: tuple[int, ...]  # every token that ends a generation; the EOS comes first
    added_ids: tuple[int, ...] = ()  # tokens that the user added, whose embeddings are untrained
    embeddings: int = 0  # rows in the model's table as it is stored, which may have more than the tokenizer uses
    kept: tuple[str, ...] = ()  # data.special_tokens, which stay tokens inside a message's text
    pictures: PictureProcessor | None = None  # None unless the model sees, and has its processor's files

    @cached_property
    def ids_for(self) -> str:
        """The value of the column `ids_for`: a digest of the tokens and the chat template, which saving keeps."""
        described = json.dumps([self.tokenizer.get_vocab(), self.tokenizer.chat_template], sort_keys=True)
        return f"tokenizer-{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    def fingerprint(self) -> str:
        """A digest that changes with anything that changes how text is tokenized."""
        tokenizer = self.tokenizer
        sample = tokenizer("A sample.")["input_ids"]  # also clears the padding and truncation of an earlier call
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend is not None else json.dumps(tokenizer.get_vocab(), sort_keys=True)
        settings = [
            *(type(tokenizer).__name__, sample, tokenizer.chat_template, tokenizer.special_tokens_map),
            *(getattr(tokenizer, name, None) for name in ("split_special_tokens", "sanitize_control_tokens")),
            *(self.stop_ids, self.embeddings, self.kept),
        ]
        if (own := self.pictures) is not None:
            settings += [own.settings, own.template, own.reserved_ids, own.max_pixels, own.fetch, own.overrides]
        return hashlib.sha256((rules + json.dumps(settings, sort_keys=True)).encode()).hexdigest()


def load_vocabulary(model_path: str, data: DataConfig, key: str = "model.path") -> Vocabulary:
    """A model's vocabulary, with the template and tokens that `data` adds. Errors call the model `key`."""
    tokenizer, homes = _load_tokenizer(model_path, key)
    grows = data.chat_template or data.special_tokens or data.eos_token
    before, old_eos = set(tokenizer.get_vocab().values()) if grows else None, tokenizer.eos_token_id
    tokens = list(data.special_tokens)
    if data.chat_template is not None:
        tokenizer.chat_template, template_tokens = _read_template(data.chat_template)
        tokens += template_tokens
    own = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    note_added(tokenizer, {*data.special_tokens, *(set(tokens) - own)})
    if tokens:
        tokenizer.add_tokens(list(dict.fromkeys(tokens)), special_tokens=True)
    if data.eos_token is not None:
        tokenizer.add_special_tokens({"eos_token": data.eos_token})
    added = () if before is None else tuple(sorted(set(tokenizer.get_vocab().values()) - before))

    stored = _json(homes, "config.json", key)
    config = stored | (stored.get("text_config") or {})
    declared = _json(homes, "generation_config.json", key).get("eos_token_id", config.get("eos_token_id"))
    stops = [tokenizer.eos_token_id, old_eos, *(declared if isinstance(declared, list) else [declared])]
    stops = [stop for stop in stops if isinstance(stop, int) and 0 <= stop < len(tokenizer)]
    pictures = _picture_processor(tokenizer, homes, stored, data, key)
    if tokenizer.chat_template:
        template = Template(tokenizer, data.chat_template_kwargs, data.date, pictures)
        found = template.terminators(special_tokens(tokenizer), tokenizer.convert_ids_to_tokens(stops))
        stops += tokenizer.convert_tokens_to_ids(found)
    embeddings = config.get("vocab_size") or 0
    return Vocabulary(tokenizer, tuple(dict.fromkeys(stops)), added, embeddings, tuple(data.special_tokens), pictures)


def _picture_processor(
    tokenizer: Any, homes: list[str], config: dict[str, Any], data: DataConfig, key: str
) -> PictureProcessor | None:
    """What a model's files say of its pictures. Only JSON is read, so that a run on text pays nothing."""
    ids: list[Any] = [config.get(f"{name}_token_id", config.get(f"{name}_token_index")) for name in _RESERVED]
    for home in homes if isinstance(ids[0], int) and ids[0] < len(tokenizer) else ():
        read = partial(_json, [home], key=key)
        if settings := read("preprocessor_config.json") | read("processor_config.json"):
            template = None if data.chat_template else read("chat_template.json").get("chat_template")
            return PictureProcessor(
                home,
                tokenizer,
                settings,
                config.get("model_type", ""),
                placeholder_id=ids[0],
                reserved_ids=tuple(own for own in ids if isinstance(own, int) and 0 <= own < len(tokenizer)),
                template=None if template == tokenizer.chat_template else template,
                max_pixels=data.max_pixels,
                fetch=data.fetch_pictures,
                overrides=data.processor_kwargs,
            )
    if data.processor_kwargs and key == "model.path":
        raise UserError(f"data.processor_kwargs is set, but {key}={homes[0]} has no processor for pictures; remove it")
    return None


def special_tokens(tokenizer: Any) -> list[str]:
    """The tokens that are matched whole in any text. Some vocabularies add runs of whitespace in the same way."""
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]


def note_added(tokenizer: Any, tokens: Iterable[str]) -> None:
    """Lists `tokens` among those that users have added."""
    tokenizer.init_kwargs[ADDED] = sorted({*tokenizer.init_kwargs.get(ADDED, ()), *tokens})


def control_ids(tokenizer: Any, stop_ids: Iterable[int]) -> frozenset[int]:
    """The tokens that a sample's text leaves out: those that stop or pad, and the base model's own special ones."""
    added = set(tokenizer.init_kwargs.get(ADDED, ()))
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    own = {index for index, content in special.items() if content not in added}
    return frozenset({*own, *stop_ids, tokenizer.pad_token_id} - {None})


def note_scoring(tokenizer: Any, data: DataConfig, shapes: Sequence[str]) -> None:
    """Keeps in the tokenizer the `data` settings with which a sample reads as the training rows of `shapes` did."""
    forms = {shape.rpartition(" (")[2] for shape in shapes}
    tokenizer.init_kwargs[SCORING] = {
        "chat": "chat template)" in forms and "plain text)" not in forms,
        "system_prompt": data.system_prompt,
        "chat_template_kwargs": data.chat_template_kwargs,
        "date": data.date,
        "special_tokens": data.special_tokens,
    }


def score_padding(vocabulary: Vocabulary) -> int | None:
    """A special token that neither stops a text nor is written by the chat template, if the tokenizer has one.

    The stock classifier reads the last token that is not padding, which rules out the EOS that many pad with.
    """
    tokenizer = vocabulary.tokenizer
    template, rows = str(tokenizer.chat_template or ""), max(vocabulary.embeddings, *vocabulary.added_ids, 0)
    special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special and n < rows}
    taken = {*vocabulary.stop_ids, tokenizer.eos_token_id}
    free = [number for number, text in special.items() if number not in taken and text not in template]
    own = [number for number in (tokenizer.pad_token_id, tokenizer.unk_token_id) if number in free]
    return next(iter(own + free), None)


def with_score_padding(vocabulary: Vocabulary) -> Vocabulary:
    """The vocabulary with that token as its padding. With none, the stock class takes one sequence at a time."""
    tokenizer, number = copy.deepcopy(vocabulary.tokenizer), score_padding(vocabulary)
    tokenizer.pad_token = None if number is None else tokenizer.convert_ids_to_tokens(number)
    return replace(vocabulary, tokenizer=tokenizer)


def _load_tokenizer(path: str, key: str) -> tuple[Any, list[str]]:
    """The tokenizer, and where to look for the model's other files: an adapter has its base model's."""
    from huggingface_hub.errors import GatedRepoError
    from transformers import AutoConfig, AutoTokenizer

    homes = [home := expanded(path)]
    name, revision = split_revision(home)
    if not (Path(home).is_dir() or is_hub_id(name)):
        raise UserError(f"{key}={path} is not a folder; give a model's folder or its hub id")
    try:
        adapter = _json(homes, "adapter_config.json", key)
        if base := adapter.get("base_model_name_or_path"):
            homes.append(base := at_revision(base, adapter.get("revision")))
            if not _json([home], "tokenizer_config.json", key):
                return _load_tokenizer(base, f"{key}={path} is an adapter, and its base_model_name_or_path")[0], homes
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # the hub's client and each tokenizer's loader raise their own kinds
        if Path(home).is_dir():
            if _json([home], "config.json", key):  # loading a tokenizer reads that too
                with _reading(home, "config.json", key):
                    AutoConfig.from_pretrained(home, trust_remote_code=False)
            why = f"holds no tokenizer that loads ({first_line(error)}); save the model's tokenizer there"
        elif isinstance(error.__cause__, GatedRepoError):
            why = "is gated; accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
        else:
            why = f"is not a folder, and did not load from the hub ({first_line(error)}); check {_HUB_REMEDY}"
        raise UserError(f"{key}={path} {why}") from error
    # Given a config and no vocabulary, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not _json([home], "tokenizer_config.json", key):
        raise UserError(f"{key}={path} holds no tokenizer; save the model's tokenizer there")
    return tokenizer, homes


def _json(homes: list[str], name: str, key: str) -> dict[str, Any]:
    """The content of a model's JSON file, from the first of `homes` that has one; or else empty."""
    for home in homes:
        try:
            file = find_file(home, name)
        except OSError as error:
            raise UserError(f"{key}: {first_line(error).removeprefix('OSError: ')}; check {_HUB_REMEDY}") from error
        with _reading(home, name, key):
            if file and (found := {**json.loads(file.read_text(encoding="utf-8"))}):
                return found
    return {}


@contextmanager
def _reading(home: str, name: str, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # configs validate with several libraries' exceptions
        raise UserError(f"{key}: {name} of {home} cannot be read ({first_line(error)}); mend it, or copy it") from error


def _read_template(given: str) -> tuple[Any, list[str]]:
    """The template, and the special tokens that it needs if it comes from another model."""
    if "{{" in given or "{%" in given:
        return given, []
    file = Path(expanded(given))
    if given.startswith("trl:"):
        folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
        files = {f"trl:{own.stem}": own for own in folder.glob("*.jinja")}
        if given not in files:
            raise UserError(f"data.chat_template={given} is none of TRL's; use one of {', '.join(sorted(files))}")
        file = files[given]
    if file.is_file():
        with _reading(str(file.parent), file.name, "data.chat_template"):
            text = file.read_text(encoding="utf-8-sig")
        if "messages" not in text or file.suffix == ".json":
            raise UserError(f"data.chat_template={given} is not a chat template; give a Jinja file or a model")
        return text, []
    if file.suffix in (".jinja", ".j2", ".jinja2", ".txt"):
        raise UserError(f"data.chat_template={given} does not exist")
    donor = _load_tokenizer(given, "data.chat_template")[0]
    if not donor.chat_template:
        raise UserError(f"data.chat_template={given} is a model with no chat template; choose an instruction-tuned one")
    source = str(donor.chat_template)
    return donor.chat_template, [token for token in special_tokens(donor) if token in source]
