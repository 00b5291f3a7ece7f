"""What a command can and cannot do in a sandbox, on files and servers that the tests make."""

import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.errors import UserError
from framework.plugin import in_background
from framework_plugins.isolation import Isolation, Sandbox, SandboxError
from tests.data.vocabularies import user
from tests.online.toys import called

PREFIX = [sys.executable, "-IS", str(Path(__file__).with_name("container.py")), "--volume={mount}", "{image}"]


def sleepers(mark):
    """The processes that run `sleep MARK`."""
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def new_mark():
    return str(10**8 + secrets.randbelow(10**8))


def soon(condition):
    end = time.monotonic() + 60
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


def kept(environments, **_):
    """1 if the episode's folder still has its note. It logs where that folder is."""
    _["log_extra"]("folder", [str(sandbox.folder) for sandbox in environments])
    return [float(sandbox.run("cat note").stdout == "mine\n") for sandbox in environments]


@pytest.mark.slow
def test_a_command_that_oversteps_gets_an_error_or_nothing_and_the_run_goes_on(play, tmp_path):
    outside, mark = tmp_path / "outside.txt", new_mark()
    outside.write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        tries = {
            "file": called("shell", command=f"cat {outside}"),
            "variables": called("shell", command="env"),
            "server": called("shell", command=f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"),
            "sleep": called("shell", command=f"setsid sleep {mark} & sleep {mark}"),
            "flood": called("shell", command="cat /dev/zero | tr '\\0' y"),
            "memory": called("python", code="bytearray(2**30)"),
            "disk": called("shell", command="head -c 3000000 /dev/zero >big"),
            "locked": called("shell", command="chmod 0 . /tmp"),
            "background": called("shell", command=f"setsid sleep {mark} &"),
        }
        note = called("shell", command="cat start >>note")
        scripts = {name: [[call, note, "Done"], [call, "Done"]] for name, call in tries.items()}
        rows = [{"prompt": [user(f"[{name}]")], "files": {"start": "mine\n"}} for name in scripts]
        limits = "env.isolation={timeout_seconds:5,output_bytes:300,memory_mb:500,file_mb:1}"
        options = "env.tools=[shell,python]", f"+{limits}", f"reward.functions=['{__file__}:kept']"
        update, lines = play(rows, scripts, "tools", *options, "generation.max_new_tokens=400")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    told = {list(scripts)[line["row"]]: line["messages"][2]["content"] for line in lines}
    names = {line.partition("=")[0] for line in told.pop("variables").splitlines()}
    assert names <= {"HOME", "LANG", "PATH", "PWD", "SHLVL", "TMPDIR", "_"}
    expected = {"file": "No such file", "server": "refused", "sleep": "limit of time", "flood": "limit of output"}
    expected |= {"memory": "MemoryError", "disk": "File size limit", "locked": "no output", "background": "no output"}
    assert {name: text for name, text in told.items() if expected[name] not in text} == {}
    assert len(told["flood"]) < 400
    assert {line["ending"] for line in lines} == {"done"}
    assert [line["reward"] for line in lines] == [float(len(line["messages"]) == 6) for line in lines]
    assert update.metrics[0]["grad_norm"] > 0
    assert not sleepers(mark)
    folders = {line["extra"]["folder"] for line in lines}
    assert len(folders) == len(lines)
    assert not any(Path(folder).parent.exists() for folder in folders)


@pytest.mark.parametrize("prefix", [None, PREFIX], ids=["bubblewrap", "prefix"])
@pytest.mark.slow
def test_no_process_or_folder_outlives_a_trainer_that_is_killed(prefix, tmp_path):
    mark, isolation = new_mark(), Isolation(prefix, prefix and str(tmp_path), timeout_seconds=600)
    command = f"setsid sleep {mark} & timeout 600 sleep {mark}"
    code = f"from framework_plugins.isolation import *; Sandbox({isolation}).run({command!r})"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}) as trainer:
        try:
            assert soon(lambda: len(sleepers(mark)) == 2)
            (folder,) = tmp_path.glob("*/*/work")
        finally:
            trainer.kill()
    assert soon(lambda: not sleepers(mark) and not folder.exists())


@settings(max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([*"'\"\\$`{}%;&|*\n -é\x01\x81", "$(id)", "{task}", "<sandbox started>"])).map("".join))
def test_arguments_variables_and_input_stay_text(text):
    with Sandbox() as sandbox:
        ran = sandbox.run(["sh", "-c", 'printf %s "$1" "$V"; cat', "sh", text], text, variables={"V": text})
    assert ran == (0, 3 * text, "", None)


def test_a_command_reaches_the_one_server_that_it_is_given_and_its_mounts_read_only(tmp_path):
    (tmp_path / "note").write_text("seen")
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        socket.create_server(("127.0.0.1", 0)) as other,
        Sandbox(Isolation(mounts=[f"{tmp_path}:/data"])) as sandbox,
    ):
        ports = own.getsockname()[1], other.getsockname()[1]
        # It waits for the server's end of the connection, which the relay would not outlive.
        script = f"touch /data/new; echo >/dev/tcp/127.0.0.1/{ports[1]}; exec 5<>/dev/tcp/127.0.0.1/{ports[0]}"
        ran = in_background(lambda: sandbox.run(f"{script}; cat /data/note >&5; cat <&5", reach=own.getsockname()))
        own.settimeout(60)
        with own.accept()[0] as connection:
            connection.sendall(connection.recv(4).upper())
        assert ran.result().stdout == "SEEN"
        assert "Read-only" in ran.result().stderr
        assert "refused" in ran.result().stderr


def test_a_prefix_that_mounts_nothing_runs_in_the_folder_with_none_of_the_trainers_variables(monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    with Sandbox(Isolation("env ROOT={folder}", network=True)) as sandbox:
        assert sandbox.run('echo "$PWD $ROOT $PRIVATE"').stdout.split() == [
            str(sandbox.folder),
            str(sandbox.folder.parent),
        ]


@pytest.mark.parametrize(
    ("isolation", "message"),
    [
        (Isolation("env"), "shares this machine's network"),
        (Isolation(image="a.sif"), "go together"),
        (Isolation(), "has no `no-such-program`"),
    ],
)
def test_what_cannot_isolate_is_refused(isolation, message):
    with pytest.raises(UserError, match=message):
        isolation.check("env.isolation", *["no-such-program"] * (isolation == Isolation()))


@pytest.mark.slow
def test_without_bubblewrap_nothing_runs(monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda _: str(tmp_path / "bwrap"))
    with Sandbox() as sandbox, pytest.raises(SandboxError, match="bwrap"):
        sandbox.run("true")
