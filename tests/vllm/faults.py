"""Does to the server at $FAULT_URL what $FAULT says."""

import os
import signal

import requests
import torch

from framework.testing.tiny import tiny_reward


def as_restarted(url, model):
    """The state of a server that has just started, without the minute that starting takes."""
    calls = [
        ("/pause", {}),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}),
        ("/update_weight_version", {"new_version": "default"}),
        ("/resume", {}),
    ]
    for card in requests.get(f"{url}/v1/models", timeout=60).json()["data"][1:]:
        calls.append(("/v1/unload_lora_adapter", {"lora_name": card["id"]}))
    for route, body in calls:
        requests.post(url + route, json=body, timeout=60).raise_for_status()


def strike():
    fault, _, argument = os.environ.get("FAULT", "").partition(" ")
    if fault and torch.distributed.get_rank() == 0:
        if fault == "restart":
            as_restarted(os.environ["FAULT_URL"], argument)
        else:
            os.killpg(int(argument), signal.Signals[fault])


def reward(completion_ids, trainer_state, **_):
    """Strikes once the first step is done."""
    if trainer_state.global_step == 1:
        strike()
    return tiny_reward(completion_ids)
