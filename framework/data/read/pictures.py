"""A picture's bytes from any of the values that rows give for one, and the checks that those bytes must pass."""

import base64
import io
import os
import urllib.request
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.data.picture import FORMATS
from framework.data.read.raw_row import BadRow, as_url, quoted
from framework.errors import first_line

_MAX_BYTES = 2**28
_REMOTE = ("http://", "https://")
_TIMEOUT = 60  # seconds
# Where a value holds its picture: datasets, verl, TRL, OpenAI and Anthropic. Bytes come before their former path.
_HOLDERS = ("bytes", "image", "image_url", "url", "source", "path")
_SCALING = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # which Qwen's own tools read there
_IN_BASE64 = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG start, which ms-swift's rows may give with no URL around
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF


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
        if (file := file_of(text, folder or Path())) is None:
            remote = text.lower().startswith(_REMOTE)
            return _fetched(text, fetch) if remote else base64.b64decode(text.partition(";base64,")[2]), None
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


def _fetched(url: str, allowed: bool) -> bytes:
    if not allowed:
        raise BadRow(f"the picture {quoted(url)} is remote; download it, or allow that with data.fetch_pictures=true")
    with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
        return _within_limit(response)


def _within_limit(stream: Any) -> bytes:
    content = bytearray()
    while block := stream.read(2**20):
        content += block
        if len(content) > _MAX_BYTES:
            raise OSError(f"it is larger than the limit of {_MAX_BYTES // 2**20} MiB")
    return bytes(content)
