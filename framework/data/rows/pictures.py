"""Where a row's pictures stand in its messages.

A message's content is always text, in which a *mark* stands for each picture. A part that holds no picture of its own
leaves a *slot*, which is filled from the row's columns, as `<image>` is.
"""

import hashlib
import mimetypes
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from framework.data.picture import Picture
from framework.data.read.pictures import held
from framework.data.read.raw_row import BadRow, quoted
from framework.data.rows.fields import Fields

# Letters and digits, which no template changes; and a digest, so that no text holds it by chance.
_SIGN = hashlib.sha256(b"picture").hexdigest()[:16]
_MARK = re.compile(rf"{_SIGN}(\d{{1,19}})x(\d{{1,9}})x(\d{{1,9}})z")  # key, width, height
SLOTS = {"image": f"{_SIGN}image", "video": f"{_SIGN}video"}
_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}  # by a part's type
_HOLDING = ("source", "image_url", "mimeType")  # Anthropic's, OpenAI's and MCP's keys

_COLUMNS = {"image": ("images", "image", "image_url", "image_path"), "video": ("videos", "video")}
_REFUSED = ("audios", "audio", "rejected_images", "rejected_videos", "rejected_audios", "pixel_values")
_AMBIGUOUS = ("image", "image_url", "image_path", "video", "audio")  # `image` may name a container

Messages = list[dict[str, Any]]
Marker = Callable[[Any], str]  # reads the picture in a value, and gives its mark


def mark_of(picture: Picture) -> str:
    return f"{_SIGN}{picture.key}x{picture.size[0]}x{picture.size[1]}z"


def has_marks(messages: Iterable[dict[str, Any]]) -> bool:
    """Whether standard messages hold a picture, or a slot for one."""
    return any(isinstance(message["content"], str) and _SIGN in message["content"] for message in messages)


def marks_in(messages: Iterable[dict[str, Any]]) -> Iterator[tuple[int, tuple[int, int]]]:
    """The key and the size of each picture in standard messages, in order."""
    for message in messages:
        if isinstance(content := message["content"], str) and _SIGN in content:
            yield from ((int(key), (int(width), int(height))) for key, width, height in _MARK.findall(content))


def texts_in(content: str) -> list[str]:
    """The pieces of a message's content between its pictures."""
    return _MARK.split(content)[::4]


def as_parts(content: str, part: Callable[[int], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's content as a list of parts. `part` makes a picture's from its key."""
    pieces = _MARK.split(content)
    parts = [{"type": "text", "text": pieces[0]}] if pieces[0] or len(pieces) == 1 else []
    for key, text in zip(pieces[1::4], pieces[4::4], strict=True):
        parts += [part(int(key)), *([{"type": "text", "text": text}] if text else [])]
    return parts


def with_marks(parts: list[Any], mark: Marker, of_tool: bool) -> list[Any]:
    """`parts`, with a part of text that holds its mark or slot in the place of each picture and each video."""
    marked = []
    for part in parts:
        given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        kind = _KINDS.get(str(given.get("type")))
        # A tool's data may well say that something is an image, but then it does not hold one.
        if kind is None or (of_tool and len(given) > 1 and not given.keys() & {given["type"], *_HOLDING}):
            marked.append(part)
            continue
        value = given.get("video", held(given)) if kind == "video" else held(given)
        text = SLOTS[kind] if value is None else frames(value, mark) if kind == "video" else mark(value)
        marked.append({"type": "text", "text": text})
    return marked


def frames(video: Any, mark: Marker) -> str:
    """The marks of a video, which is a list of frames."""
    video = video.get("video") if isinstance(video, dict) else video
    if not isinstance(video, list) or not video:
        raise BadRow("a video should be a list of its frames, each a picture; a video file is not decoded")
    return "".join(map(mark, video))


def without_pictures(value: Any) -> Any:
    """A column's value, with a bare part in the place of each that holds a picture or a video."""
    if isinstance(value, list):
        return [without_pictures(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = _KINDS.get(str(value.get("type")))
    if kind and any(value.get(key) for key in (kind, *_HOLDING)):
        return {"type": kind}
    return {key: without_pictures(item) for key, item in value.items()}


def picture_columns(fields: Fields) -> dict[str, str]:
    """The role that holds the row's pictures, and the one with its videos, if any. Other media make it a bad row."""
    for role in filter(lambda role: _holds_media(fields, role), fields.among(_REFUSED)):
        raise BadRow(
            f"column {quoted(fields.name(role))} holds media that cannot be trained on; "
            f"if the text stands without it, set data.columns.unused={fields.name(role)}"
        )
    found: dict[str, str] = {}
    for kind, roles in _COLUMNS.items():
        for role in filter(lambda role: _holds_media(fields, role), fields.among(roles)):
            if found.setdefault(kind, role) != role:
                names = [fields.name(found[kind]), fields.name(role)]
                raise BadRow(f"columns {quoted(names)} both hold pictures; set data.columns.unused to one of them")
    return found


def column_marks(fields: Fields, kind: str, role: str) -> list[str]:
    """The marks of each picture, or each video, in a column."""
    listed = isinstance(value := fields.take(role), str) and value.lstrip().startswith("[")
    items = fields.structure(role) if listed else value if isinstance(value, list) else [value]
    try:
        if kind == "image":
            return list(map(fields.mark, items))
        return [frames(video, fields.mark) for video in ([items] if role == "video" else items)]
    except BadRow as cause:
        name = fields.name(role)
        raise BadRow(f"column {quoted(name)} holds media, but {cause}; or set data.columns.unused={name}") from None


def filled(prompt: Messages, sides: Sequence[Messages], kind: str, marks: Sequence[str]) -> list[Messages]:
    """The prompt and each side, with a column's `marks` in their slots. Each side goes on where the prompt ends."""
    parts, slot = [prompt, *sides], SLOTS[kind]
    texts = ["".join(str(message["content"]) for message in part) for part in parts]
    if not any(slot in text for text in texts):
        if all(any(mark in text for text in texts) for mark in marks):  # it has none, or repeats what the parts hold
            return parts
        slot = f"<{kind}>"
    first, *others = (text.count(slot) for text in texts)
    asking = next((message for message in prompt if message["role"] == "user"), None)
    if asking and not any((first, *others)) and not any(_MARK.search(text) for text in texts):
        return [[m | {"content": "".join(marks) + m["content"]} if m is asking else m for m in prompt], *sides]
    if (places := next((first + own for own in others or [0] if first + own != len(marks)), None)) is not None:
        raise BadRow(
            f"the text has {places} places for {kind}s, and the row's columns have {len(marks)}; give one for each "
            f"<{kind}> or part, in a column `{kind}s`"
        )

    def fill(part: Messages, own: Iterator[str]) -> Messages:
        if any(slot in str(m["content"]) and not isinstance(m["content"], str) for m in part):
            raise BadRow(f"a tool's result has <{kind}> inside its JSON; give the result as text, or as parts")
        return [
            m | {"content": re.sub(slot, lambda _: next(own), m["content"])} if slot in str(m["content"]) else m
            for m in part
        ]

    return [fill(prompt, iter(marks)), *(fill(side, iter(marks[first:])) for side in sides)]


def _holds_media(fields: Fields, role: str) -> bool:
    if (value := fields.peek(role)) in (None, "", [], "[]"):
        return False
    if role not in _AMBIGUOUS or not isinstance(value, str):
        return role not in _AMBIGUOUS or isinstance(value, bytes | dict | list)
    kind, word = mimetypes.guess_type(value := value.strip())[0] or "", role.partition("_")[0]
    named = kind.startswith(("image/", "audio/", "video/")) or value.lower().endswith((".webp", ".jfif", ".avif"))
    return named or held(value).startswith(("http://", "https://", "data:")) or f"<{word}>" in str(fields.values)
