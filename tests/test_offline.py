import os
import socket
from unittest import mock

import pytest
from huggingface_hub import constants

from framework.cli import go_offline_without_network
from framework.cli.compose import compose


@pytest.fixture
def silent_hub(monkeypatch):
    """A port of our own, on which nothing listens."""
    with socket.socket() as held, mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        held.bind(("127.0.0.1", 0))
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{held.getsockname()[1]}"
        os.environ.pop("HF_HUB_OFFLINE", None)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield


@pytest.mark.parametrize(
    ("setting", "needs_hub"),
    [
        ("model.path=gpt2", True),
        ("data.path=[rows.jsonl,{path:a.jsonl,reward_params:{judge:{path:lab/model}}}]", True),
        ("data.path=[lab/rows.ndjson.xz,model,env] teacher.path=policy reward.params.math.column=solution", False),
    ],
)
def test_a_run_does_not_wait_for_a_silent_hub_whichever_key_names_it(
    silent_hub, tmp_path, monkeypatch, setting, needs_hub
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    assert go_offline_without_network(compose(["model.path=model", *setting.split()])) == needs_hub
    assert ("HF_HUB_OFFLINE" in os.environ, constants.HF_HUB_OFFLINE) == (needs_hub, needs_hub)
