"""The code on a page of the manual."""

import re


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_examples(page, folder):
    """Saves each Python block whose first line is a comment with its file's name."""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\S+\.py)\n", block):
            (folder / named[1]).write_text(block)
