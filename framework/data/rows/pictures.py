"""A row's pictures: where they stand in its messages, and then their bytes, from a path, a URL or the row itself.

A message's content is always text, in which a *mark* stands for each picture. A part that holds no picture of its own
leaves a *slot*, which is filled from the row's columns, as `<image>` is.
"""

import base64
import hashlib
import io
import mimetypes
import os
import re
import urllib.request
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.data.picture import FORMATS, Picture
from framework.data.read.raw_row import BadRow, as_url, quoted
from framework.data.rows.fields import Fields
from framework.errors import first_line

# Letters and digits, which no template changes; and a digest, so that no text holds it by chance.
_SIGN = hashlib.sha256(b"picture").hexdigest()[:16]
_MARK = re.compile(rf"{_SIGN}(\d{{1,19}})x(\d{{1,9}})x(\d{{1,9}})z")  # key, width, height
SLOTS = {"image": f"{_SIGN}image", "video": f"{_SIGN}video"}
_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}  # by a part's type
_HOLDING = ("source", "image_url", "mimeType")  # Anthropic's, OpenAI's and MCP's keys

_COLUMNS = {"image": ("images", "image", "image_url", "image_path"), "video": ("videos", "video")}
_REFUSED = ("audios", "audio", "rejected_images", "rejected_videos", "rejected_audios", "pixel_values")
_AMBIGUOUS = ("image", "image_url", "image_path", "video", "audio")  # `image` may name a container

_MAX_BYTES = 2**28
_REMOTE = ("http://", "https://")
_TIMEOUT = 60  # seconds
# Where a value holds its picture: datasets, verl, TRL, OpenAI and Anthropic. Bytes come before their former path.
_HOLDERS = ("bytes", "image", "image_url", "url", "source", "path")
_SCALING = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # which Qwen's own tools read there
_IN_BASE64 = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG start, which ms-swift's rows may give with no URL around
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF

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
    return named or held(value).startswith((*_REMOTE, "data:")) or f"<{word}>" in str(fields.values)


def held(value: Any) -> Any:
    """The path, URL, bytes or PIL image inside a content part or a column's item. None if it has none."""
    while isinstance(value, Mapping):
        if key := next((key for key in _SCALING if value.get(key) is not None), None):
            raise BadRow(f"a picture has its own {key}, which is not applied; remove it, and see data.processor_kwargs")
        if isinstance(encoded := value.get("base64") or value.get("data"), str):  # Anthropic's and MCP's
            return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        value = next((value[key] for key in _HOLDERS if value.get(key) not in (None, "", b"")), None)
    return f"data:;base64,{value}" if isinstance(value, str) and value.startswith(_IN_BASE64) else value


def file_of(value: Any, folder: Path) -> Path | None:
    """The file that a value names, whether or not it exists; None if it holds its picture, or is a URL."""
    if not isinstance(value := held(value), str | Path) or str(value)[:8].lower().startswith(("data:", *_REMOTE)):
        return None
    return (folder / os.path.expanduser(str(value).removeprefix("file://"))).absolute()  # noqa: PTH111 (never raises)


def stamp(file: Path) -> str:
    """Text that changes whenever a file is written, replaced, created or removed."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def loaded(value: Any, folder: Path | None, fetch: bool) -> tuple[bytes, str | None]:
    """A picture's bytes, and the path of its file if it has one. With no `folder`, a path is refused."""
    if isinstance(value := held(value), bytes):
        return value, None
    if (text := as_url(value)) is None:
        raise BadRow(f"a picture should be a path, bytes or a data URL, not {quoted(value)}")
    try:
        if text.lower().startswith(_REMOTE):
            if not fetch:
                raise BadRow(f"the picture {quoted(text)} is remote; download it, or set data.fetch_pictures=true")
            with urllib.request.urlopen(text, timeout=_TIMEOUT) as response:
                return _within_limit(response), None
        if (file := file_of(text, folder or Path())) is None:
            return base64.b64decode(text.partition(";base64,")[2]), None
        if folder is None:
            raise BadRow(f"the picture {quoted(text)} is a path, which is not read here; give it as a data URL")
        if not file.is_file():  # nor a device or a pipe, whose reading might never end
            raise BadRow(f"the picture {quoted(text)} is no file (looked from {folder.absolute()}); check its path")
        with file.open("rb") as stream:
            return _within_limit(stream), str(file)
    except BadRow:
        raise
    except Exception as error:  # of base64, the file system or HTTP
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BadRow(f"the picture {quoted(text)} cannot be read ({cause})") from None


def upright_size(content: bytes, max_pixels: int, name: str) -> tuple[int, int]:
    """A picture's width and height. It is decoded, to see that it is whole, only if it is within the limit."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own limit, and harmless damage to EXIF
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            width, height = image.size
            if width * height > max_pixels:
                raise BadRow(f"{name} has {width} x {height} pixels, over data.max_pixels={max_pixels}; scale it down")
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a JPEG with a preview
                raise BadRow(f"{name} has several frames; give each as a picture of its own")
            if image.mode in ("I", "F"):
                raise BadRow(f"{name} has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
            image.draft(None, (1, 1))  # JPEG then skips most of the arithmetic, and still reads all of its data
            image.load()
            # TIFF's reader has turned it already, and removed the tag.
            return (height, width) if image.getexif().get(_ORIENTATION) in _SIDEWAYS else (width, height)
    except BadRow:
        raise
    except UnidentifiedImageError:
        raise BadRow(f"{name} is none of {', '.join(FORMATS)}; convert it") from None
    except Exception as error:  # each decoder raises its own kinds
        raise BadRow(f"{name} cannot be decoded ({first_line(error)}); replace it") from None


def _within_limit(stream: Any) -> bytes:
    content = bytearray()
    while block := stream.read(2**20):
        content += block
        if len(content) > _MAX_BYTES:
            raise OSError(f"it is larger than the limit of {_MAX_BYTES // 2**20} MiB")
    return bytes(content)
