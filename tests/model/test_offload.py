"""Offloading's copies, on a side stream that is as late as a GPU's may be: it works only when it is waited for."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.model.activations import recompute_layers


class LateStream(TorchFunctionMode):
    def __init__(self, events):
        super().__init__()
        self.events, self.queue = events, []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function is torch.Tensor.copy_
        self.events.append("copy")
        self.queue.append((arguments[0].fill_(torch.nan), arguments[1]))

    def wait_stream(self, other):
        pass

    def finish(self):
        while self.queue:
            torch.Tensor.copy_(*self.queue.pop(0))


class Layer(GradientCheckpointingLayer):
    def __init__(self, events):
        super().__init__()
        self.events, self.linear = events, torch.nn.Linear(4, 4)

    def forward(self, hidden):
        self.events.append("layer")
        return self.linear(hidden).sin()


@pytest.fixture
def events(monkeypatch):
    events, empty = [], torch.empty
    side = LateStream(events)

    def wait(stream):
        events.extend(["wait"] * bool(stream.queue))
        stream.finish()

    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **keywords: empty(*shape, **keywords))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(wait_stream=wait))
    return events


def test_each_copy_runs_beside_a_layer_and_ends_before_its_tensor_is_used(events):
    body, hidden = torch.nn.Sequential(*(Layer(events) for _ in range(3))), torch.randn(5, 4, requires_grad=True)
    expected = torch.autograd.grad(body(hidden).sum(), [hidden, *body.parameters()])
    recompute_layers(body, offload=True)
    for _ in range(2):  # a second pass must not fetch the first one's inputs
        events.clear()
        torch.testing.assert_close(torch.autograd.grad(body(hidden).sum(), [hidden, *body.parameters()]), expected)
        beside_a_layer = ["copy", "layer", "wait"]
        assert events == [*beside_a_layer * 3, "copy", "wait", *beside_a_layer * 2, "layer"]
