"""Pictures in a run's log and report."""

import json
from types import SimpleNamespace

from framework.cli.compose import compose
from framework.data.picture import Picture
from framework.report.html.pages import write_run_report
from framework.report.metrics_log import MetricsLog, as_logged
from framework.report.run_folder import RunFolder
from tests.vision_models import tiny_picture


def test_a_report_shows_the_pictures_of_a_prompt_and_of_an_episodes_messages(tmp_path):
    asked, returned, later = (Picture(key, tiny_picture(key), 4) for key in (1, 2, 3))
    config, folder = compose([f"run.dir='{tmp_path}'"]), RunFolder(tmp_path)
    folder.begin(config)
    log = MetricsLog(folder, None, None, None, None, lambda lines: as_logged(SimpleNamespace(config=config), lines))
    line = {"row": 0, "prompt_ids": [5], "completion": "a", "reward": 1.0, "advantage": 0.0, "pictures": [asked]}
    result = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "picture:2"}}]}
    episode = line | {"step": 2, "ending": "done", "messages": [], "pictures": []}
    log.rollouts([{"step": 1} | line, {"step": 1} | line | {"row": 1, "pictures": [later]}])
    log.rollouts([{"step": 2} | episode, {"step": 2} | episode | {"messages": [result], "pictures": [returned]}])
    write_run_report(folder, str)
    page = (tmp_path / "report.html").read_text()
    assert [page.count(picture.thumbnail()) for picture in (asked, returned, later)] == [1, 1, 0]
    assert json.loads((tmp_path / "rollouts.jsonl").read_text().splitlines()[1])["pictures"] == ["picture:3"]
