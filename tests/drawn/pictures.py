"""Pictures in drawn rows, in a form that both a run and the reference read."""

import functools
import io
import itertools

from PIL import Image

from framework.config.data import DataConfig
from framework.data.tokenize.vocabulary import load_vocabulary
from tests.reference import Placeholder
from tests.vision_models import tiny_picture

# By a row's place: each picture's seed and size. The first two rows also have the same text.
_SHOWN = [[(0, 24, 16)], [(1, 24, 16)], [], [(0, 24, 16), (2, 12, 40)], [], [(3, 32, 32)]]


@functools.cache
def _processor(model):
    return load_vocabulary(str(model), DataConfig()).pictures.processor


def with_pictures(rows, model, folder, draw):
    """The rows with pictures somewhere in their prompts. In half of all draws, the second step has none."""
    processor, shown = _processor(model), [*_SHOWN[:5], draw.choice([[], _SHOWN[5]])]
    rows = [rows[0], rows[1] | {"prompt_ids": rows[0]["prompt_ids"]}, *rows[2:]]
    share, found = draw.random(), []
    for row, pictures in zip(rows, shown, strict=True):
        cut, between, files = int(share * len(row["prompt_ids"])), [], []
        for seed, *size in pictures:
            files.append(folder / f"picture-{seed}.png")
            files[-1].write_bytes(content := tiny_picture(seed, *size))
            between += [*_tokens(processor, Image.open(io.BytesIO(content))), 9]
        ids = [*row["prompt_ids"][:cut], *between, *row["prompt_ids"][cut:]]
        found.append(row | {"prompt_ids": ids} | ({"images": list(map(str, files))} if files else {}))
    return found


def with_shots(rows, folder):
    """The rows with three pictures of one size for their agent."""
    for seed in range(3):
        (folder / f"shot-{seed}.png").write_bytes(tiny_picture(10 + seed))
    return [
        row | {"shots": [str(folder / f"shot-{(place + n) % 3}.png") for n in range(3)]}
        for place, row in enumerate(rows)
    ]


def with_shots_shown(line, model):
    """A logged episode of `toys.agent`, with all of each picture's placeholders, of which the log has the first."""
    *early, last = line["sequences"]
    shots = [
        [own for own in _tokens(_processor(model), Image.open(file)) if isinstance(own, Placeholder)]
        for file in line["shots"]
    ]

    def shown(sequence, pictures):
        waiting = iter(pictures)
        parts = [next(waiting) if token == shots[0][0] else [token] for token in sequence["ids"]]
        starts = [0, *itertools.accumulate(map(len, parts))]
        trained = [[starts[edge] for edge in span] for span in sequence["trained"]]
        return {"ids": [token for part in parts for token in part], "trained": trained}

    return line | {"sequences": [*(shown(own, shots[:2]) for own in early), shown(last, shots[2:])]}


def _tokens(processor, image):
    ids = processor(text=[processor.image_token], images=[[image]], add_special_tokens=False)["input_ids"][0]
    named = getattr(processor.tokenizer, "image_token_id", None) or processor.image_token_id
    return [Placeholder.of(int(own), image, processor) if own == named else int(own) for own in ids]
