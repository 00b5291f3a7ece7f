"""What is shown while a source is tokenized."""

import threading

from framework.system import terminal
from framework.system.terminal import Display


def test_no_thread_redraws_the_bar_while_workers_may_fork(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes any stream for a terminal
    monkeypatch.setenv("TERM", "xterm")
    before = set(threading.enumerate())
    with Display(True).rows("Tokenizing") as show:
        show(0.5, 1234)
        assert set(threading.enumerate()) <= before
    assert "1,234 rows" in capsys.readouterr().err


def test_a_log_gets_a_line_now_and_then_from_the_rank_that_shows(monkeypatch, capsys):
    for shows, seconds in ((True, 30), (False, -1), (True, -1)):
        monkeypatch.setattr(terminal, "_LOG_SECONDS", seconds)
        with Display(shows).rows("Tokenizing \x1b.csv") as show:
            show(0.5, 1234)
    assert capsys.readouterr().err == "Tokenizing \\x1b.csv: 50%, 1,234 rows\n"
