"""Rows with pictures. Expected ids and pixels come from the model's stock processor, given a whole conversation."""

import base64
import functools
import http.server
import io
import json
import os
import threading
from dataclasses import replace

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from framework.cli.compose import compose
from framework.cli.objects import words_for
from framework.config.data import DataConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.picture import PICTURE, key_of
from framework.data.read.raw_row import BadRow
from framework.data.stream import StreamOrder
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from tests.data.vocabularies import template, write_rows
from tests.vision_models import tiny_picture, tiny_vision_model

A, B, NARROW = tiny_picture(1), tiny_picture(2), tiny_picture(3, 48, 8)
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": parts[0] if isinstance(parts[0], str) else list(parts)}


def said(words):
    return {"role": "assistant", "content": words}


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def saved(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda family: str(tiny_vision_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture
def prepare(seeing, tmp_path):
    """Prepares rows from a folder that also holds a.png, b.png and narrow.png, and is not the working one."""
    for name, content in (("a", A), ("b", B), ("narrow", NARROW)):
        (tmp_path / f"{name}.png").write_bytes(content)

    def prepared(rows, kind="completions", family="qwen3_vl", streaming=False, scored=False, **settings):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        prepared.data = data = DataConfig(path=str(path), **settings)
        prepared.vocabulary = load_vocabulary(seeing(family), data)
        return prepare_data(data, prepared.vocabulary, DataNeeds(kind, 512, scored=scored), True, streaming)

    return prepared


def sequences(example):
    """Each sequence's ids, and the content of each of its pictures, after checking the stream against both."""
    for side in example.continuations or [None]:
        parts = [(example.prompt, example.inputs), *([(side.ids, side.inputs)] if side else [])]
        stream = np.concatenate([own.get(PICTURE, np.zeros((len(ids), 2), int)) for ids, own in parts])
        shown = [example.pictures[key] for key, row in stream.tolist() if key and not row]
        assert stream[stream[:, 0] > 0].tolist() == [[p.key, row] for p in shown for row in range(p.tokens)]
        ids = np.concatenate([ids for ids, _ in parts])
        assert len(set(ids[stream[:, 0] > 0])) <= 1
        assert not set(ids[stream[:, 0] > 0]) & set(ids[stream[:, 0] == 0])
        yield ids.tolist(), [picture.content() for picture in shown]


def stock(vocabulary, messages, pictures, prompt=False):
    """What the processor makes of the whole conversation at once."""
    rendered = vocabulary.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    images = [[Image.open(io.BytesIO(content)) for content in pictures]]
    made = vocabulary.pictures.processor(text=[rendered], images=images, add_special_tokens=False, return_tensors="pt")
    return made["input_ids"][0].tolist(), made


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_a_conversation_has_the_processors_ids_and_a_picture_its_pixels(prepare, family):
    messages = [user(text("is "), IMAGE, text("red?")), said("no"), user(IMAGE, IMAGE), said("yes")]
    rows = [{"messages": messages, "images": ["a.png", "narrow.png", "a.png"]}, {"messages": [user("hi"), said("ho")]}]
    example, plain = prepare(rows, family=family).train
    vocabulary = prepare.vocabulary
    assert list(sequences(example)) == [(stock(vocabulary, messages, [A, NARROW, A])[0], [A, NARROW, A])]
    [side] = example.continuations
    assert vocabulary.tokenizer.decode(side.ids[side.trained]) == "no<eos>yes<eos>"
    assert (plain.has_inputs, plain.pictures) == (False, {})
    made = stock(vocabulary, [user(IMAGE)], [NARROW])[1]
    picture = example.pictures[key_of(NARROW)]
    pixels = vocabulary.pictures.pixels(picture)
    assert "pixel_values" in pixels
    assert all(torch.equal(value, made[name]) for name, value in pixels.items())
    assert picture.grid == (tuple(made["image_grid_thw"][0].tolist()) if "qwen" in family else ())


def test_every_spelling_of_a_row_gives_the_same_example(prepare, tmp_path):
    def chat(*parts):
        return {"messages": [user(*parts), said("no")]}

    both, asked, encoded = {"images": ["a.png", "b.png"]}, text("same?"), base64.b64encode(B).decode()
    turns = [{"from": "human", "value": "<image><image>same?"}, {"from": "gpt", "value": "no"}]
    rows = [
        chat(IMAGE, IMAGE, asked) | both,
        chat("same?") | both,
        {"conversations": turns} | both,
        {"conversations": turns, "images": ["a.png", encoded]},
        {"prompt": "<image><image>same?", "completion": "no", "images": [{"path": "a.png", "bytes": None}, url(B)]},
        {"instruction": "same?", "output": "no", "images": json.dumps([str(tmp_path / "a.png"), "b.png"])},
        chat({"type": "image_url", "image_url": {"url": url(A)}}, {"type": "image", "image": "b.png"}, asked),
        chat(IMAGE, {"type": "image", "source": {"type": "base64", "data": encoded}}, asked) | {"image": "a.png"},
        chat({"type": "video", "video": ["a.png", f"file://{tmp_path}/b.png"]}, asked),
        chat("<video>same?") | {"videos": [["a.png", "b.png"]]},
    ]
    examples = prepare(rows).train
    expected = stock(prepare.vocabulary, [user(IMAGE, IMAGE, asked), said("no")], [A, B])[0]
    assert [list(sequences(example)) for example in examples] == [[(expected, [A, B])]] * len(rows)
    prompt = examples[0].prompt.tolist()
    [again] = prepare([{"prompt_ids": prompt, "completion_ids": expected[len(prompt) :]} | both]).train
    assert list(sequences(again)) == [(expected, [A, B])]


def test_embedded_pictures_go_once_to_the_cache_and_never_into_columns(prepare, tmp_path, cache):
    messages = [user({"type": "image_url", "image_url": {"url": url(B)}}, text("<image>so?")), said([text("no")])]
    rows = [{"messages": messages, "image": {"bytes": A, "path": "gone.png"}, "level": level} for level in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    splits = prepare(tmp_path / "rows.parquet", "prompts")
    example = splits.train[2]
    expected = stock(prepare.vocabulary, [user(IMAGE, IMAGE, text("so?"))], [B, A], prompt=True)[0]
    assert list(sequences(example)) == [(expected, [B, A])]
    assert splits.has_pictures
    assert len({p.source for own in splits.train for p in own.pictures.values()}) == 2
    assert "base64" not in str(example.columns)
    assert example.columns.keys() == {"messages", "level", "prompt"}
    assert example.columns["prompt"][0]["content"][1]["image_url"]["url"] == f"picture:{key_of(A)}"


def test_objects_and_streams_give_the_examples_of_a_file(prepare, tmp_path, monkeypatch):
    row = {"prompt": "so?", "completion": "no"}
    expected = list(sequences(prepare([row | {"image": "a.png"}]).train[0]))
    monkeypatch.chdir(tmp_path)
    listed = [row | {"image": image} for image in ("a.png", A, Image.open("a.png"))]
    table = datasets.Dataset.from_list([row | {"image": {"bytes": A}}]).cast_column("image", datasets.Image())
    for rows in (listed, table, table.to_iterable_dataset()):
        splits = prepare(compose(words_for([], rows, None, None)).data.path, streaming=True)
        streamed = StreamOrder(splits, prepare.data, prepare.vocabulary, 0, 3, 1, False, None, print).batch(0)
        for example in (*splits.train, *streamed):
            [(ids, _)], [picture] = sequences(example), example.pictures.values()
            assert (ids, picture.open().tobytes()) == (expected[0][0], Image.open("a.png").tobytes())


def test_a_replaced_picture_changes_the_digest_and_stops_a_run_that_has_read_the_old_one(prepare, tmp_path):
    rows = [{"prompt": "so?", "completion": "no", "image": name} for name in ("a.png", "late.png")]
    again = functools.partial(prepare, rows, skip_bad_rows=True, max_dropped=0.5)
    first = again()
    os.utime(tmp_path / "a.png", (0, 0))
    assert again().fingerprint == first.fingerprint
    (tmp_path / "a.png").write_bytes(B)
    assert again().fingerprint != first.fingerprint
    with pytest.raises(UserError, match=r"a\.png has changed"):
        first.train[0].pictures[key_of(A)].open()
    (tmp_path / "late.png").write_bytes(A)
    assert [shown for example in again().train for _, shown in sequences(example)] == [[B], [A]]


def test_a_picture_is_upright_in_rgb_and_on_white(seeing):
    processor = load_vocabulary(seeing("qwen3_vl"), DataConfig()).pictures
    plain = Image.new("RGB", (32, 16), "white")
    plain.paste("black", (0, 0, 16, 8))
    turned, exif = plain.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    clear = Image.new("RGBA", plain.size, (255, 0, 0, 0))
    clear.paste((0, 0, 0, 255), (0, 0, 16, 8))
    palette = Image.fromarray(np.asarray(plain.convert("L")) // 255).convert("P")
    palette.putpalette([0, 0, 0, 9, 99, 9])
    deep = Image.fromarray(np.asarray(plain.convert("L")).astype(np.uint16) * 253 + 600)
    for content in (
        *(saved(turned, kind, exif=exif) for kind in ("JPEG", "PNG", "TIFF")),
        *(saved(image, "PNG") for image in (clear, clear.convert("LA"), plain.convert("L"), deep)),
        saved(palette, "PNG", transparency=1),
        saved(plain.convert("CMYK"), "JPEG"),
        saved(clear, "WEBP", lossless=True),
    ):
        picture = processor.read(content)
        assert picture.size == plain.size
        assert np.abs(np.asarray(picture.open(), int) - np.asarray(plain)).max() < 8


def test_a_picture_over_the_limit_is_never_decoded(seeing):
    processor = load_vocabulary(seeing("qwen3_vl"), DataConfig(max_pixels=383)).pictures
    with pytest.raises(BadRow, match=r"24 x 16 pixels, over data\.max_pixels=383"):
        processor.read(A[:60])


def test_each_mistake_is_a_bad_row_with_its_cause(prepare, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    (tmp_path / "cut.jpg").write_bytes(saved(noise, "JPEG")[:-500])
    (tmp_path / "moving.gif").write_bytes(saved(noise, "GIF", save_all=True, append_images=[noise.rotate(90)]))
    row, one = {"prompt": "<image>so?", "completion": "no"}, {"images": ["a.png"]}
    for bad, cause in (
        (row | {"image": "none.png"}, "'none.png' is no file"),
        (row | {"images": ["."]}, "is no file"),
        (row | {"image": "cut.jpg"}, "'cut.jpg' cannot be decoded"),
        (row | {"images": ["rows.jsonl"]}, "is none of PNG"),
        (row | {"image": "moving.gif"}, "several frames"),
        (row | {"images": [{"image": "a.png", "max_pixels": 99}]}, "its own max_pixels"),
        (row | {"images": [None]}, "should be a path"),
        (row | {"images": ["a.png", "b.png"]}, "1 places for images, and the row's columns have 2"),
        (row | {"videos": ["a.mp4"]}, "list of its frames"),
        (row | one | {"image": "b.png"}, "both hold pictures"),
        ({"messages": [user(IMAGE), said("no")]}, "1 places for images, and the row's columns have 0"),
        ({"prompt": "so?", "completion": "<image>"} | one, "an answer holds a picture"),
        ({"text": "<image>so"} | one, "pictures need a prompt"),
        ({"prompt_ids": [5, 6], "completion_ids": [7]} | one, "take 6 placeholders"),
        ({"prompt_ids": [5], "completion_ids": [44] * 6} | one, "placeholder is trained"),
    ):
        with pytest.raises(UserError, match=f"line 1: .*{cause}"):
            prepare([bad])
    with pytest.raises(UserError, match="0 times for 1 pictures"):
        prepare([row | one], chat_template=template("qwen2_5_vl").replace("<|image_pad|>", ""))


def test_a_url_is_fetched_only_if_that_is_allowed(prepare, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        rows = [{"prompt": "so?", "completion": "no", "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        with pytest.raises(UserError, match=r"data\.fetch_pictures=true"):
            prepare(rows)
        threading.Thread(target=server.handle_request, daemon=True).start()
        [example] = prepare(rows, fetch_pictures=True).train
    assert next(sequences(example))[1] == [A]


def test_a_placeholder_that_a_message_spells_stays_letters(prepare):
    rows = [{"messages": [user("<image>"), said("no")]}]
    rows += [{"messages": [user(IMAGE, text("<image>")), said("no")], "image": "narrow.png"}]
    plain, mixed = prepare(rows, family="smolvlm").train
    placeholder = prepare.vocabulary.pictures.placeholder_id
    assert [example.prompt.tolist().count(placeholder) for example in (plain, mixed)] == [0, 12]


def test_truncation_keeps_every_picture_of_a_prompt_whole_or_drops_the_row(prepare):
    messages = [user("a" * 30 + "<image>" + "b" * 60 + "<image>c"), said("d" * 9), user("<image>"), said("e" * 9)]
    rows = [{"messages": messages, "images": ["a.png", "narrow.png", "b.png"]}]
    rows += [{"messages": [user("hi"), said("ho")]}]
    kept = []
    for limit in range(20, 200, 17):
        *cut, _ = prepare(rows, family="smolvlm", max_length=limit, overlong="truncate", max_dropped=1.0).train
        for ids, shown in (found for example in cut for found in sequences(example)):
            whole = [prepare.vocabulary.pictures.sequence(picture) for picture in cut[0].pictures.values()]
            assert len(ids) <= limit
            assert shown in ([A, NARROW], [A, NARROW, B])
            assert len(whole) == len(shown)
            assert all(bytes(own) in bytes(ids) for own in whole)
            kept.append(len(shown))
    assert set(kept) == {2, 3}


def test_a_template_that_wants_parts_and_lives_with_the_processor_is_used(prepare, seeing, tmp_path):
    home = tiny_vision_model(tmp_path / "model", "smolvlm")
    (home / "chat_template.jinja").unlink()
    source = template("smolvlm").replace("<end_of_utterance>", "<eos>")
    (home / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    data = DataConfig(
        path=str(write_rows(tmp_path / "r.jsonl", [{"prompt": "so", "completion": "no", "image": "a.png"}]))
    )
    data = replace(data, processor_kwargs={"do_image_splitting": False})
    vocabulary = load_vocabulary(str(home), data)
    [example] = prepare_data(data, vocabulary, DataNeeds("completions", 512), True).train
    vocabulary.pictures.save_changes(home)
    exported = load_vocabulary(str(home), DataConfig(chat_template=source))
    assert next(sequences(example))[0] == stock(exported, [user(IMAGE, text("so")), said([text("no")])], [A])[0][:-1]
    assert example.pictures[key_of(A)].tokens == 4
    with pytest.raises(UserError, match=r"processor_kwargs\.splitting is no setting"):
        load_vocabulary(str(home), DataConfig(processor_kwargs={"splitting": False})).pictures.read(A)
