"""A picture as an example holds it: a reference to its encoded bytes, which only the rank that needs it decodes."""

from dataclasses import dataclass

__all__ = ["PICTURE", "Picture"]

# The input stream that marks placeholders, [tokens, 2]: the picture's key, and which row of its features goes there.
PICTURE = "picture"


@dataclass(frozen=True)
class Picture:
    """One picture, with what the model's processor makes of it."""

    key: int  # a hash of its content, from 1 to 2**62; equal keys are the same picture
    source: str | bytes  # the path of a file that holds it, or that file's content
    tokens: int  # its placeholders, and so the rows of its features
    grid: tuple[int, ...] = ()  # its patches in time, height and width, where the processor gives `image_grid_thw`
