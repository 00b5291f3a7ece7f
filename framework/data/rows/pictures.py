"""Where a row's pictures stand in its messages.

A message's content is always text, in which a *mark* stands for each picture. A part that holds no picture of its own
leaves a *slot*, which is filled from the row's columns, as `<image>` is.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from framework.data.picture import Picture
from framework.data.read.pictures import held
from framework.data.read.raw_row import BadRow

# Letters and digits, which no template changes; and a digest, so that no text holds it by chance.
_SIGN = hashlib.sha256(b"picture").hexdigest()[:16]
_MARK = re.compile(rf"{_SIGN}(\d{{1,19}})x(\d{{1,9}})x(\d{{1,9}})z")  # key, width, height
SLOTS = {"image": f"{_SIGN}image", "video": f"{_SIGN}video"}
_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}  # by a part's type
_HOLDING = ("source", "image_url", "mimeType")  # Anthropic's, OpenAI's and MCP's keys

Marker = Callable[[Any], str]  # reads the picture in a value, and gives its mark


def mark_of(picture: Picture) -> str:
    return f"{_SIGN}{picture.key}x{picture.size[0]}x{picture.size[1]}z"


def marks_in(messages: Iterable[dict[str, Any]]) -> Iterator[tuple[int, tuple[int, int]]]:
    """The key and the size of each picture in standard messages, in order."""
    for message in messages:
        if isinstance(content := message["content"], str) and _SIGN in content:
            yield from ((int(key), (int(width), int(height))) for key, width, height in _MARK.findall(content))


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
