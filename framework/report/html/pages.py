"""The pages: a run's report.html, and the comparison of several runs, for `task=report` and for a sweep.

`Run` is what any page knows of a run. The pages follow; then what a comparison shows, in which runs that differ only in
their seed are one line; and last the samples of a run's page: the first prompt of a few steps and of each evaluation
set, with samples from its best to its worst.
"""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import jinja2
import yaml

from framework.checkpoint import folders
from framework.checkpoint.migrate import completed
from framework.config import Config, dotted, naming_settings
from framework.config.options import file_defaults
from framework.config.run import usual_sign
from framework.report.html import charts
from framework.report.html.charts import Costs, Curves, Gallery, Point, read_curves
from framework.report.html.diagnosis import Diagnosis
from framework.report.intervals import ENDS
from framework.report.metrics_log import MetricNames, set_label, widest_pass
from framework.report.model_card import shared_message, shared_settings
from framework.report.rank_log import Failure, read_status, read_warnings
from framework.report.run_folder import EVAL_ROLLOUTS, RunFolder, lines_from, parsed, step_range
from framework.system.disk import replace_text, writing
from framework.system.terminal import printable

_SHOWN_CHARACTERS = 3000
_STEPS, _SAMPLES = 4, 6  # whose rollouts are shown
_OF_A_GROUP = "step", "row", "source"
_STEP_AND_SET = re.compile(rb'^\{"step": (\d+)(, "set": ".*?", |, "model": )?')
_SEED = "train.seed"
_SPEED, _MEMORY = "tokens/s", "peak GiB"
_LABEL_WORDS = 4  # settings; a line that needs more is called by its folder

Decode = Callable[[Sequence[int]], str]
Line = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A run as far as it has come, or a job of a sweep that never began."""

    label: str
    folder: Path | None
    settings: Mapping[str, Mapping[str, Any]]  # empty if they are lost, or were refused
    curves: Curves
    state: str
    cause: str  # of a stop or a failure

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        settings, status = folder.config() or {}, {"state": "finished"} if folder.finished else read_status(path)
        curves, cause = read_curves(folder), settings and shared_message(status.get("cause") or "", settings)
        state = status.get("state", "finished" if curves else "waiting")
        return cls(path.resolve().name, path, settings, curves, state, cause or "")

    @classmethod
    def of_job(cls, label: str, config: Config | None, failure: Failure | None) -> "Run":
        """A job of a sweep, which has no config if that was refused."""
        run = cls.read(config.run_dir) if config else cls(label, None, {}, {}, "failed", "")
        settings = (config or Config()).to_dict()
        run = replace(run, state="failed", cause=shared_message(failure.text, settings)) if failure else run
        return replace(run, label=label, settings=settings) if config else run

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def steps(self) -> int:
        return int(max((points[-1][0] for points in self.curves.values()), default=0))

    @cached_property
    def names(self) -> MetricNames:
        return MetricNames.of(self.settings)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis.of(self.curves, self.names)


def write_run_report(folder: RunFolder, decode: Decode) -> None:
    write_report(folder.path, run_page(Run.read(folder.path), decode))


def run_page(run: Run, decode: Decode | None, on_request: bool = False) -> str:
    """A metric's chart has a line for each set. Without `decode`, the page shows only the text that the logs hold."""
    assert run.folder is not None
    curves, names, shown = run.curves, run.names, run.settings and shared_settings(run.settings)
    sets = list(dict.fromkeys([None, *(names.split(name)[1] for name in curves)]))
    metrics: dict[str, dict[int, Sequence[Point]]] = defaultdict(dict)
    for name, points in sorted(curves.items(), key=lambda item: item[0].startswith("eval/")):
        metric, on = names.split(name)
        metrics[metric][sets.index(on)] = points
    further = [f"{name}/loss" for name in shown.get("algo", {}).get("also", ())]
    leading = [*names.leading(curves), *further, *(names.split(name)[0] for name in run.diagnosis.metrics)]
    # The log of evaluations' samples may be a user's own file, unless the run sampled in them.
    sampled = [int(step) for name in curves if re.fullmatch("eval/.*mean_length", name) for step, _ in curves[name]]
    warnings = read_warnings(run.folder) if run.settings else {}  # only the settings say what to keep out of them
    return render(
        "run",
        title=run.label,
        on_request=on_request,
        run=run,
        config=shown,
        config_text=yaml.safe_dump(shown, sort_keys=False, allow_unicode=True) if shown else "",
        warnings={shared_message(text, run.settings): count for text, count in warnings.items()},
        labels=[set_label(name, several=len(sets) > 2) for name in sets],
        gallery=Gallery.of(metrics, list(dict.fromkeys(leading))),
        costs=Costs.of(curves),
        groups=sample_groups(run.folder / "rollouts.jsonl", decode),
        held_out=evaluation_groups(run.folder / EVAL_ROLLOUTS, {min(sampled), max(sampled)} if sampled else (), decode),
    )


def comparison_page(title: str, runs: Sequence[Run], on_request: bool = False) -> str:
    """A table of figures, the settings that differ, each run's verdict, and a chart for each metric."""
    groups = by_seed(runs)
    # A seed that is still under way would drag down the mean of those that have finished.
    counted = [[run for run in own if run.finished] or [run for run in own if run.curves] for own in groups]
    metrics: dict[str, dict[int, Sequence[Point]]] = defaultdict(dict)
    for number, own in enumerate(counted):
        for name, points in mean_curves([run.curves for run in own]).items():
            metrics[name][number] = points
    leading = [
        name
        for run in runs
        for wanted in run.names.leading(run.curves)
        for name in sorted((own for own in run.curves if run.names.split(own)[0] == wanted), key=len)
    ]
    leading += [name for run in runs for name in run.diagnosis.metrics]
    differing, labels = _differences([own[0] for own in groups])
    table = [[figures(run.curves, run.names) for run in own] for own in counted]
    return render(
        "comparison",
        title=title,
        on_request=on_request,
        groups=groups,
        counted=counted,
        labels=labels,
        differing=differing,
        columns=columns(table, [any(run.finished for run in own) for own in groups]),
        gallery=Gallery.of(metrics, list(dict.fromkeys(leading))),
    )


def episode_page(line: Mapping[str, Any], decode: Decode) -> str:
    """A page that shows one episode's line of rollouts.jsonl, for a tracker."""
    title = f"Step {line['step']}, row {line['row']}"
    return render("episode_page", title=title, episode=_shown_episode(line, decode))


def examples_page(examples: Sequence[tuple[str, Sequence[Sequence[tuple[str, bool, str]]]]]) -> str:
    """A page of titled examples. Each piece of a sequence has a text, whether it is trained, and any thumbnail."""
    return render("examples", title="Rows with pictures", examples=examples)


def _excerpt(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return printable(text if extra <= 0 else f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.globals["frame"] = charts
    pages.filters |= {"excerpt": _excerpt, "printable": printable}
    pages.filters["figure"] = lambda value, digits=4: "" if value is None else charts.short(value, digits)
    pages.filters["duration"] = lambda seconds: timedelta(seconds=round(seconds))
    return pages


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html.jinja").render(**values)


def write_report(folder: Path, page: str) -> None:
    folders.refuse_foreign(filter(folders.is_foreign, [folder / "report.html"]))
    with writing(folder / "report.html"):
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / "report.html", page)


def by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups of runs that differ in their seed alone. A repeat of a seed is no new draw, so it starts another."""
    groups, repeats = defaultdict(list), Counter[str]()
    for number, run in enumerate(runs):
        settings = _compared(run.settings)
        seed, others = settings.pop(_SEED, None), repr(sorted(settings.items()) or number)
        repeats[f"{seed} {others}"] += 1
        groups[others, repeats[f"{seed} {others}"]].append(run)
    return list(groups.values())


def mean_curves(seeds: Sequence[Curves]) -> Curves:
    """Each metric's mean at the steps that all seeds have. Their lowest and highest take its interval's place."""
    found = {name: points for curves in seeds for name, points in curves.items() if not name.endswith(ENDS)}
    for name in list(found) if len(seeds) > 1 else ():
        own = [dict(curves.get(name, ())) for curves in seeds]
        values = {step: [seed[step] for seed in own] for step in own[0] if all(step in seed for seed in own)}
        found[name] = [(step, fmean(theirs)) for step, theirs in values.items()]
        found[name + ENDS[0]] = [(step, min(theirs)) for step, theirs in values.items()]
        found[name + ENDS[1]] = [(step, max(theirs)) for step, theirs in values.items()]
    return {name: points for name, points in found.items() if points}


def _compared(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The dotted settings that can change a result. A key that has come since the run has its default."""
    return naming_settings(completed(settings) | dotted(settings)) if settings else {}


def _differences(runs: Sequence[Run]) -> tuple[dict[str, list[Any]], list[str]]:
    """Each setting that differs, with all runs' values; and a label for each, from those that somebody chose."""
    stored = [_compared(run.settings) for run in runs]
    shown = [_compared(run.settings and shared_settings(run.settings)) for run in runs]
    keys = dict.fromkeys(key for own in stored for key in own if key != _SEED)
    differing = [key for key in keys if len({repr(own.get(key)) for own in stored if own}) > 1]
    defaults = [own and file_defaults(own) for own in stored]
    chosen = [
        key
        for key in differing
        if key.endswith((".name", ".stage"))
        or any(key in own and own[key] != theirs.get(key) for own, theirs in zip(stored, defaults, strict=True))
    ] or ["algo.name"]
    labels = []
    for run, own in zip(runs, shown, strict=True):
        words = [f"{key.removesuffix('.name')}={own[key]}" for key in chosen if key in own]
        labels.append(" ".join(words) if 0 < len(words) <= _LABEL_WORDS else run.label)
    labels = [own if labels.count(own) == 1 else run.label for own, run in zip(labels, runs, strict=True)]
    return {key: [own.get(key) for own in shown] for key in differing}, labels


@dataclass(frozen=True)
class Column:
    """One figure for each group that has it, by the group's number."""

    name: str
    values: Mapping[int, float]  # the mean over seeds
    spreads: Mapping[int, float]  # their standard deviation, if there are several
    best: frozenset[int]


def figures(curves: Curves, names: MetricNames) -> dict[str, float]:
    """A run's measure in training and on each evaluation set, its pass@k, its speed and its memory."""
    found, metrics = {}, {name: names.split(name)[0] for name in curves}
    for wanted in (names.measure(curves), "pass@1", widest_pass(metrics.values())):
        for name in sorted((name for name in curves if metrics[name] == wanted), key=lambda name: name == wanted):
            points = curves[name]  # one training batch is noisy, so the last tenth of the steps count
            found[name] = fmean(value for _, value in points[-max(len(points) // 10, 1) if name == wanted else -1 :])
    # In whole sequences, so that a run which shares more is not taken for a slower one.
    tokens, seconds = dict(curves.get("unshared_tokens", ())), dict(curves.get("step_seconds", ()))
    if spent := sum(seconds.get(step, 0) for step in tokens):
        found[_SPEED] = sum(tokens.values()) / spent
    if (peak := Costs.of(curves).peak_bytes) is not None:
        found[_MEMORY] = peak / 2**30
    return found


def columns(groups: Sequence[Sequence[Mapping[str, float]]], finished: Sequence[bool]) -> list[Column]:
    """The table's columns, from each seed's figures. Only finished groups compete, and none wins if all are equal."""
    result, names = [], dict.fromkeys(name for group in groups for seed in group for name in seed)
    for name in sorted(names, key=lambda name: (name == _MEMORY, name == _SPEED)):
        seeds = dict(enumerate([seed[name] for seed in group if name in seed] for group in groups))
        values = {number: fmean(own) for number, own in seeds.items() if own}
        spreads = {number: stdev(own) for number, own in seeds.items() if len(own) > 1}
        rivals = {number: float(f"{value:.4g}") for number, value in values.items() if finished[number]}  # as shown
        choose = min if name == _MEMORY or usual_sign(name) < 0 else max
        best = {number for number, value in rivals.items() if value == choose(rivals.values())}
        result.append(Column(name, values, spreads, frozenset(best if len(best) < len(rivals) else ())))
    return result


def sample_groups(log: Path, decode: Decode | None) -> list[dict[str, Any]]:
    """Groups from the start of `log` to its end. It may be gigabytes, and only those lines are read."""
    found = filter(None, (_first_group(lines_from(log, step)) for step in _spread(step_range(log), _STEPS)))
    return [_shown(lines, decode) for lines in {lines[0]["step"]: lines for lines in found}.values()]


def evaluation_groups(log: Path, steps: Collection[int], decode: Decode | None) -> list[dict[str, Any]]:
    """The first group of each set at these steps. Only their lines are parsed, and none of task=eval's."""
    groups = []
    for step in sorted(steps):
        for (at, which), lines in itertools.groupby(lines_from(log, step), lambda line: _STEP_AND_SET.findall(line)[0]):
            if int(at) != step or which == b', "model": ':
                break
            groups.append(_first_group(lines))
    return [_shown(lines, decode) for lines in groups if lines]


def _first_group(lines: Iterator[bytes]) -> list[Line]:
    """The samples of the first prompt."""
    groups = itertools.groupby(filter(None, map(parsed, lines)), lambda own: [own.get(key) for key in _OF_A_GROUP])
    return next((list(group) for _, group in groups), [])


def _shown(lines: Sequence[Line], decode: Decode | None) -> dict[str, Any]:
    """A row's samples under its prompt. A compact line has only the prompt's end; an episode's tokens hold it."""
    first, kinds, episodes = lines[0], defaultdict(list), "ending" in lines[0]
    prompt = first.get("prompt_end") or (None if episodes else first.get("prompt"))
    if decode and "prompt_ids" in first and not episodes:
        prompt = decode(first["prompt_ids"])
    elif isinstance(prompt, list):
        prompt = "\n".join(": ".join(_shown_message(message)) for message in prompt)
    for line in sorted(lines, key=lambda line: math.inf if line["reward"] is None else -line["reward"]):
        kinds[line.get("role"), str(line.get("extra", {}).get("tag"))].append(line)  # so that each kind is seen
    most = max(_SAMPLES // len(kinds), 2)
    picked = [own[place] for own in list(kinds.values())[:_SAMPLES] for place in _spread(range(len(own)), most)]
    small = {"thumbnails": first.get("thumbnails", {})}
    samples = [(line, _shown_episode(small | dict(line), decode) if "ending" in line else None) for line in picked]
    thumbnails = [] if episodes else _thumbnails(first.get("pictures", ()), first)
    return {"first": first, "prompt": prompt, "samples": samples, "thumbnails": thumbnails}


def _thumbnails(references: Sequence[str], line: Line) -> list[str]:
    """The thumbnails that a line holds of these pictures."""
    return list(filter(None, map(line.get("thumbnails", {}).get, references)))


def _spread(numbers: range, count: int) -> list[int]:
    """At most `count` evenly spaced numbers, with the first and the last."""
    return sorted({numbers[round(index * (len(numbers) - 1) / (count - 1))] for index in range(count) if numbers})


def _shown_episode(line: Line, decode: Decode | None) -> dict[str, Any]:
    """An episode's messages, each with its role, text and thumbnails; and its token sequences, if ids are stored."""
    stored = line.get("sequences", ()) if decode else ()
    earlier: list[list[int]] = [[], *(sequence["ids"] for sequence in stored)]
    # An agent that calls only `llm.generate` has no messages.
    messages = line["messages"] or ([] if stored else [{"role": "assistant", "content": line["completion"]}])
    shown = [(*_shown_message(own), _thumbnails(re.findall(r"picture:\d+", str(own)), line)) for own in messages]
    sequences = [_shown_sequence(own, before, decode) for own, before in zip(stored, earlier, strict=False) if decode]
    return {"ending": line["ending"], "error": line.get("error"), "messages": shown, "sequences": sequences}


def _shown_message(message: Any) -> tuple[str, str]:
    """A message's role and text. An agent may set its own transcript, so any value must do."""
    if not isinstance(message, Mapping):
        return "", _as_text(message)
    return str(message.get("role", "")), "\n".join(filter(None, _parts(message)))


def _parts(message: Mapping[str, Any]) -> Iterator[str]:
    if reasoning := message.get("reasoning_content"):
        yield f"[reasoning] {_as_text(reasoning)}"
    content = message.get("content")
    for part in content if isinstance(content, list) and "picture:" in str(content) else [content]:
        match part:
            case {"type": "image_url"}:
                yield "[picture]"
            case {"type": "text", "text": text}:
                yield _as_text(text)
            case _ if part is not None:
                yield _as_text(part)
    for call in message.get("tool_calls") or ():
        yield f"[call] {_as_text(call.get('function', call) if isinstance(call, Mapping) else call)}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown_sequence(sequence: Mapping[str, Any], before: Sequence[int], decode: Decode) -> dict[str, Any]:
    """A sequence from where it leaves the one `before`, or from its first trained token if that is sooner."""
    ids = sequence["ids"]
    edges = [*itertools.chain.from_iterable(sequence["trained"]), len(ids)]
    shared = next((n for n, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before))
    repeated = min(shared, edges[0])
    spans = enumerate(itertools.pairwise([repeated, *edges]))  # every second one is trained
    passages = [(decode(ids[a:b]), n % 2 == 1) for n, (a, b) in spans if a < b]
    return {"tokens": len(ids), "repeated": repeated, "passages": passages}
