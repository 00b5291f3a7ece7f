"""A picture as an example holds it: a reference to its encoded bytes, which only the rank that needs it decodes."""

import base64
import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from framework.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

# The input stream that marks placeholders, [tokens, 2]: the picture's key, and which row of its features goes there.
PICTURE = "picture"

# Pillow knows many more, some of which it hands to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL = 320  # pixels on its longer side


@dataclass(frozen=True)
class Picture:
    """One picture, with what the model's processor makes of it."""

    key: int  # a hash of its content, from 1 to 2**62; equal keys are the same picture
    source: str | bytes = field(repr=False)  # the path of a file that holds it, or that file's content
    tokens: int  # its placeholders, and so the rows of its features
    grid: tuple[int, ...] = ()  # its patches in time, height and width, where the processor gives `image_grid_thw`
    size: tuple[int, int] = (0, 0)  # its width and height in pixels, upright

    def content(self) -> bytes:
        """The encoded bytes. Raises UserError if its file no longer holds those that it was read with."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            content = Path(self.source).read_bytes()
        except OSError as error:
            raise UserError(f"the picture {self.source} cannot be read any more ({error.strerror})") from error
        if key_of(content) != self.key:
            raise UserError(f"the picture {self.source} has changed since its row was read; put it back, or start anew")
        return content

    def open(self) -> "Image":
        """The picture as it is trained on: upright, in RGB, and on white where it is transparent."""
        from PIL import Image, ImageOps

        image: Image.Image = Image.open(io.BytesIO(self.content()), formats=FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def thumbnail(self) -> str:
        """A small JPEG as a data URL. It is made from the decoded pixels, and so holds nothing else of the file."""
        from PIL import Image

        (image := self.open()).thumbnail((_THUMBNAIL, _THUMBNAIL))
        Image.frombytes("RGB", image.size, image.tobytes()).save(stream := io.BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"


def reference(key: int | str) -> str:
    """The URL by which a message refers to a picture that has been read."""
    return f"picture:{key}"


def key_of(content: bytes) -> int:
    """The key of the picture whose file holds `content`."""
    return (int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 2) + 1
