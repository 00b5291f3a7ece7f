import os
import time

from filelock import FileLock

import framework
from tests.data.vocabularies import Model, write_rows


def test_pruning_removes_what_no_run_has_opened_lately_and_nothing_else(tmp_path, cache, capsys):
    model = Model(tmp_path / "model")
    old, used = (write_rows(tmp_path / name, [{"text": name}]) for name in ("old.jsonl", "used.jsonl"))
    folders = [model.prepare(rows)._stores[0].folder for rows in (old, used)]
    others = [cache / "reference" / ("a" * 32), cache / "data" / f"{'b' * 32}.partial", cache / "data" / "mine"]
    for folder in (*folders, *others):
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder, (0, time.time() - 40 * 86_400))
    model.prepare(used)

    framework.run("task=cache")
    listed = capsys.readouterr().out
    assert f"40.0  tokens of {old}" in listed
    assert f" 0.0  tokens of {used}" in listed
    assert all(folder.exists() for folder in (*folders, *others))

    with FileLock(others[1].with_suffix(".lock")):
        framework.run("task=cache", "task.prune_days=30")
    assert [folder.exists() for folder in (*folders, *others)] == [False, True, False, True, True]
    assert f"removed: tokens of {old}" in capsys.readouterr().out
    assert len(model.prepare(old)) == 1
