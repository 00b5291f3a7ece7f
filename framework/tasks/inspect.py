"""`task=inspect`: the tokens that a run would train on, shown before any weights load."""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from framework.config import Config, registry
from framework.data.dataset import Dataset
from framework.data.example import Continuation, Example
from framework.data.order import EpochOrder, RowOrder
from framework.data.picture import PICTURE, Picture
from framework.parallel.mesh import Mesh, RankGroup
from framework.planning.workload import EpochTokens, epoch_tokens
from framework.report.html.pages import examples_page
from framework.report.run_folder import RunFolder
from framework.system.process import RankEnv
from framework.system.terminal import printable
from framework.training.job import Job, load_job

_FILE, _PAGE = "examples.jsonl", "examples.html"
_SHOWN, _ON_PAGE = 3, 20  # examples
_SPAN_CHARACTERS = 600
_BAR_CELLS = 30
_GROUPED = "grouped"  # the sampler whose saving is reported
_WORTH_SAYING = 0.02  # of the tokens, which larger packs would save

Span = tuple[list[int] | Picture, bool]  # a run of ids or a picture, and whether it is trained


def run(config: Config) -> None:
    # A run that would lose too many rows is the one that most needs looking at, so that check comes last.
    job = load_job(replace(config, data=replace(config.data, max_dropped=1.0)))
    streamed, job = job.splits.streamed, replace(job, splits=replace(job.splits, streamed=()))
    dataset, tokenizer, kind = job.splits.train, job.vocabulary.tokenizer, job.objective.kind
    _write_examples(dataset, tokenizer, RunFolder(config.run_dir))

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if kind != "prompts":
        console.print(Text.assemble("Trained tokens are ", _trained("like this"), "."))
    for index in sorted({int(index) for index in np.linspace(0, len(dataset) - 1, _SHOWN)}):
        for text in _shown(dataset[index], tokenizer, kind == "pairs"):
            console.print(text)
    console.print()
    console.print(_histogram(dataset))
    console.print()
    for summary in dataset.summaries:
        console.print(printable("\n".join(summary.lines())))
    stops = ", ".join(tokenizer.convert_ids_to_tokens(list(job.vocabulary.stop_ids)))
    console.print(printable(f"Stop tokens: {stops}"))
    for line in _totals(job):
        console.print(line)
    if streamed:
        console.print("Training streams, so all of this is about the first rows; data.streaming=false shows all")
    console.print(printable(f"Every kept row is in {config.run_dir / _FILE}"))
    if dataset.measure("pictures").any():
        _write_page(dataset, tokenizer, RunFolder(config.run_dir))
        console.print(printable(f"Some are shown with their pictures in {config.run_dir / _PAGE}"))
    sys.stdout.flush()

    for checked in (dataset, *job.splits.eval.values()):
        for summary in checked.summaries:
            summary.check(config.data.max_dropped)


def _sequences(example: Example) -> list[list[Span]]:
    """The prompt with each continuation in turn, or alone."""
    prompt = _spans(_prompt(example), example)
    return [[*prompt, *_spans(continuation, example)] for continuation in example.continuations] or [prompt]


def _prompt(example: Example) -> Continuation:
    return Continuation(example.prompt, np.zeros(len(example.prompt), bool), inputs=example.inputs)


def _spans(part: Continuation, example: Example) -> list[Span]:
    """The runs of trained and of other tokens. A picture stands for all from its first placeholder to its last."""
    stream = part.inputs.get(PICTURE, np.zeros((0, 2), int))
    places = np.flatnonzero(stream[:, 0])
    own = np.split(places, np.flatnonzero(stream[places, 1] == 0))[1:]
    pictures = {run[0]: example.pictures[stream[run[0], 0]] for run in own}  # by where they start
    changes = np.flatnonzero(np.diff(part.trained)) + 1
    edges = sorted({0, *changes, *pictures, *(run[-1] + 1 for run in own), len(part.ids)})
    return [(pictures.get(a) or part.ids[a:b].tolist(), bool(part.trained[a])) for a, b in itertools.pairwise(edges)]


def _decoded(tokenizer: Any, *pieces: list[int] | Picture) -> str:
    """The text of consecutive pieces, with a few words for each picture."""
    text = ""
    for is_ids, run in itertools.groupby(pieces, lambda piece: isinstance(piece, list)):
        own: list[Any] = list(run)
        if is_ids:
            ids = list(itertools.chain(*own))
            text += tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        else:
            text += "".join(f"[picture of {p.size[0]} x {p.size[1]} pixels: {p.tokens:,} tokens]" for p in own)
    return text


def _write_page(dataset: Dataset, tokenizer: Any, folder: RunFolder) -> None:
    """Writes a page of examples that have pictures, from all over the data set."""
    having = np.flatnonzero(dataset.measure("pictures"))
    examples = []
    for example in map(dataset.__getitem__, np.unique(having[np.linspace(0, len(having) - 1, _ON_PAGE, dtype=int)])):
        small = {picture: picture.thumbnail() for picture in example.pictures.values()}
        sequences = [
            [(_decoded(tokenizer, own), trained, "" if isinstance(own, list) else small[own]) for own, trained in spans]
            for spans in _sequences(example)[-_SHOWN:]
        ]
        examples.append((f"Row {example.row} {example.source_name or ''}", sequences))
    with folder.replacing(_PAGE) as page:
        page.write(examples_page(examples))


def _write_examples(dataset: Dataset, tokenizer: Any, folder: RunFolder) -> None:
    with folder.replacing(_FILE) as lines:
        for example in dataset:
            sequences = [
                {
                    "text": _decoded(tokenizer, *(own for own, _ in spans)),
                    "trained": [_decoded(tokenizer, ids) for ids, trained in spans if trained],
                }
                for spans in _sequences(example)
            ]
            origin = {} if example.source is None else {"source": example.source}
            lines.write(json.dumps({"row": example.row, **origin, "sequences": sequences}) + "\n")


def _trained(text: str) -> Text:
    """Trained text, marked. The brackets are for a pipe or a log, which has no colour."""
    return Text.assemble(("⟦", "dim"), (text, "bold green"), ("⟧", "dim"))


def _shown(example: Example, tokenizer: Any, paired: bool) -> Iterator[Text]:
    def styled(ids: list[int] | Picture, trained: bool) -> Text:
        text, half = _decoded(tokenizer, ids), _SPAN_CHARACTERS // 2
        if len(text) > _SPAN_CHARACTERS:
            text = f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
        return _trained(printable(text)) if trained else Text(printable(text))

    yield Text(f"\n── Row {example.row}: prompt, {len(example.prompt):,} tokens", "cyan")
    yield Text.assemble(*(styled(*span) for span in _spans(_prompt(example), example)))
    for number, side in enumerate(example.continuations):
        name = {True: "desirable", False: "undesirable", None: "completion"}[side.label]
        name = ("chosen", "rejected")[number] if paired else name
        yield Text(f"── {name}, {side.trained.sum():,} of {len(side.ids):,} tokens trained", "cyan")
        yield Text.assemble(*(styled(*span) for span in _spans(side, example)))


def _histogram(dataset: Dataset) -> Table:
    """The lengths of all rows before any was dropped or cut, since it is read to choose data.max_length."""
    counts: Counter[int] = sum((summary.lengths for summary in dataset.summaries), Counter())
    table = Table("Tokens in a row's longest sequence", "Rows", "", box=None, pad_edge=False)
    for column in table.columns[:2]:
        column.justify = "right"
    for power in range(min(counts).bit_length() - 1, max(counts).bit_length()):
        count = counts[2**power]
        bar = "█" * -(-_BAR_CELLS * count // max(counts.values()))
        table.add_row(f"{2**power // 2 + 1:,} to {2**power:,}", f"{count:,}", bar)
    return table


def _totals(job: Job) -> Iterator[str]:
    """The lines about the first epoch, as the run's sampler draws it: it may repeat some rows and omit others."""
    dataset, order = job.splits.train, job.order()
    epoch = order.indices(0)
    median = int(np.median(dataset.measure("longest")))
    yield f"Kept sequences: median {median:,} tokens, longest {dataset.longest_sequence:,}"
    if not np.array_equal(np.sort(epoch), np.arange(len(dataset))):
        yield f"The sampler's first epoch draws {len(epoch):,} rows, {len(np.unique(epoch)):,} of them distinct"
    if not len(epoch):
        return
    if not job.objective.online:
        yield from _computed(job, order)
        return
    generations, new_tokens = job.config.algo.num_generations, job.config.generation.max_new_tokens
    prompts = dataset.measure("prompt")[epoch].astype(np.int64)
    share = prompts.sum() * (generations - 1) / (generations * (prompts + new_tokens).sum())
    yield (
        f"Sharing prompts saves at least {share:.1%} of the tokens, "
        f"with {generations} completions of up to {new_tokens:,} tokens each"
    )


def _computed(job: Job, order: RowOrder) -> Iterator[str]:
    """What an offline epoch computes in the run's own packs, and what another order or larger packs would save."""
    dataset, train, mesh = job.splits.train, job.config.train, _mesh(job.config)
    packer = job.packer(mesh)
    own = epoch_tokens(dataset, order, packer, job.objective)
    trained = dataset.measure("trained")[order.indices(0)].sum(dtype=np.int64)
    yield f"An epoch computes {_count(own)} tokens, and trains on {trained:,}"
    yield (
        f"  in steps of {train.batch_size:,} rows and packs of {packer.budget:,} tokens, on {mesh.dp_size} "
        f"data-parallel x {mesh.sp.size} sequence-parallel ranks on {mesh.device.type}"
    )
    if own.counted < own.steps:
        yield f"  estimated from {own.counted:,} of its {own.steps:,} steps"
    yield f"Without sharing it would compute {own.unshared:,}, so sharing saves {1 - own.share:.1%}"

    best, larger = own, "A higher train.micro_tokens"
    if job.config.sampler.name != _GROUPED:
        order = EpochOrder(dataset, registry.load("samplers", _GROUPED, "sampler"), train.seed, train.batch_size)
        best, larger = epoch_tokens(dataset, order, packer, job.objective), "With it, a higher train.micro_tokens"
        yield f"sampler={_GROUPED} would compute {_count(best)}, {_change(own, best)}"
    roomy = epoch_tokens(dataset, order, replace(packer, budget=best.unshared), job.objective)
    if roomy.share < (1 - _WORTH_SAYING) * best.share:
        yield f"{larger} could bring that down to {_count(roomy)}, {_change(own, roomy)}"


def _count(tokens: EpochTokens) -> str:
    return f"{'about ' * (tokens.counted < tokens.steps)}{tokens.computed:,}"


def _change(own: EpochTokens, other: EpochTokens) -> str:
    saved = 1 - other.share / own.share
    return f"which saves {saved:.1%} more" if saved >= 0.0005 else "which saves nothing more"


def _mesh(config: Config) -> Mesh:
    """The ranks that training would have if it were started here, with no process group behind them."""
    launcher, started = config.launcher, RankEnv.find()
    gpus = launcher.gpus_per_node or torch.cuda.device_count()
    ranks = started.ranks if started else launcher.nodes * config.sp.node_ranks(launcher, gpus)
    degree, _ = config.sp.degrees(ranks)
    device = torch.device("cuda" if gpus else "cpu")
    return Mesh(device, world=RankGroup(tuple(range(ranks))), sp=RankGroup(tuple(range(degree))))
