"""The compiled kernels at a real model's widths, in bfloat16, against the stock layers in float32."""

import copy

import pytest
import torch
from transformers import AutoModel, Qwen3Config

from framework.model.fused import fuse
from framework.model.head import ENTROPY, LOGP, Head, HeadSettings, ReadOut
from tests.gpu import rehearsal

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:a fused layer falls back")]


def results(body, read, weight, tokens):
    ids = torch.randint(len(weight), (1, tokens), generator=torch.Generator().manual_seed(tokens)).cuda()
    logp, entropy = read(body(ids, use_cache=False)[0][0], ids[0].flip(0))
    grads = torch.autograd.grad((logp + entropy).sum(), [weight, *body.parameters()])
    return [logp, entropy, *(grad.float() for grad in grads)]


def test_fused_layers_and_head_equal_the_stock_ones_and_compile_once(request):
    rehearsing = request.config.pluginmanager.has_plugin(rehearsal.__name__)
    width, vocabulary, largest = (64, 100, 130) if rehearsing else (2048, 32_003, 9000)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary, "num_hidden_layers": 1}
    config = Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=128)
    torch.manual_seed(0)
    body = AutoModel.from_config(config).bfloat16().cuda()
    linear = torch.nn.Linear(width, vocabulary, bias=False).bfloat16().cuda()
    stock, stock_linear = (copy.deepcopy(module).float() for module in (body, linear))
    fuse(body)
    head = Head(linear, None, HeadSettings(1.0, None, 1024, fused=True))

    def ours(hidden, labels):
        columns = head(hidden, labels, ReadOut(0.8, entropy=True))
        return columns[:, LOGP], columns[:, ENTROPY]

    def plainly(hidden, labels):
        softmax = torch.distributions.Categorical(logits=stock_linear(hidden) / 0.8)
        return softmax.log_prob(labels), softmax.entropy()

    for step, tokens in enumerate((40, largest, 5, 77)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = results(body, ours, linear.weight, tokens)
        for mine, expected in zip(actual, results(stock, plainly, stock_linear.weight, tokens), strict=True):
            assert (mine - expected).norm() <= 0.05 * expected.norm()
