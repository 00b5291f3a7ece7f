import json
from html.parser import HTMLParser

import pytest

from framework.cli.compose import compose
from framework.report.html.chart import BOTTOM, LEFT, RIGHT, TOP, Chart
from framework.report.html.pages import SweepEntry, write_run_report, write_sweep_report
from framework.report.run_folder import RunFolder
from tests.runs import GRPO, Run

MARKUP = '</pre><script>alert("hi")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.marked, self.inside = [], "", [], None
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.inside = tag
        assert not {"src", "href"} & dict(attributes).keys(), "the page must need no other file"

    def handle_endtag(self, tag):
        self.inside = None

    def handle_data(self, data):
        self.text += data
        self.marked += [data] * (self.inside == "mark")


def written(path, losses, *overrides):
    config = compose([f"run.dir='{path}'", *overrides])
    folder = RunFolder(path)
    folder.begin(config)
    folder.append("metrics.jsonl", [{"step": n, "loss": x, "step_seconds": 1.0} for n, x in enumerate(losses, 1)])
    return config, folder


def test_a_run_ends_with_a_page_of_its_curves_config_and_rollouts(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", (*GRPO, "train.steps=2"))
    run.train(ranks(1))
    page = Page(run.folder)
    assert page.tags.count("polyline") == len({name for line in run.lines() for name in line} - {"step"})
    assert "num_generations: 3" in page.text
    assert all(line["completion"] in page.text for line in run.lines("rollouts.jsonl")[:3])


def test_users_text_stays_text(tmp_path):
    _, folder = written(tmp_path, [1.0, float("nan")], f"data.system_prompt='{MARKUP}'")
    line = {"step": 1, "row": 0, "prompt_ids": [1], "completion": MARKUP, "reward": None, "advantage": 0.0}
    folder.append("rollouts.jsonl", [line])
    folder.append("eval.jsonl", [{"step": 1, f"eval/{MARKUP}": 1.0}])
    write_run_report(folder, lambda ids: MARKUP)
    page = Page(tmp_path)
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(MARKUP) == 4


def test_a_sweep_has_one_table_and_overlaid_curves(tmp_path):
    entries = [SweepEntry(f"x={n}", written(tmp_path / str(n), [2.0, 0.125 * n])[0], None) for n in (1, 3)]
    write_sweep_report(tmp_path, "sweep", [*entries, SweepEntry(MARKUP, None, MARKUP)])
    page = Page(tmp_path)
    assert (page.tags.count("table"), page.tags.count("tr")) == (1, 4)
    assert (page.tags.count("figure"), page.tags.count("g")) == (2, 4)
    assert "0.375" in page.text
    assert "script" not in page.tags


def test_a_long_run_makes_a_small_page(tmp_path):
    _, folder = written(tmp_path, [1 / step for step in range(1, 20_001)])
    write_run_report(folder, json.dumps)
    assert (tmp_path / "report.html").stat().st_size < 50_000


@pytest.mark.parametrize(
    "values", [[0.0], [5.0, 5.0], [-3.0, 1e-9], [1e-7, 3e-7], [0.6931471, 0.6931472], [4e10, 9e10]]
)
def test_any_curve_stays_inside_its_frame_and_has_distinct_labels(values):
    chart = Chart.of("x", {0: list(enumerate(values, 1))})
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in chart.lines[0])
    for ticks in (chart.x_ticks, chart.y_ticks):
        assert len({label for _, label in ticks}) == len(ticks) >= 2
