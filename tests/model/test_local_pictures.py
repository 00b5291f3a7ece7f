"""`generation=local` with pictures, against the stock model on what its own processor makes of them."""

from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from framework.config.data import DataConfig
from framework.config.model import ModelConfig
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.model.tower import Tower
from framework.online.generation import Request, Sampling
from framework.online.local.generator import LocalGenerator
from tests import reference
from tests.model.policies import plain_policy
from tests.vision_models import VISION_FAMILIES, tiny_picture, tiny_vision_model

_DEFAULT = "smolvlm", "qwen3_vl", "gemma3"
_LONG = pytest.mark.long


def seeing(folder, family):
    model = tiny_vision_model(folder, family)
    policy, processor = plain_policy(ModelConfig(path=str(model))), load_vocabulary(str(model), DataConfig()).pictures
    policy.tower = policy.module.tower = Tower(policy.model, policy.source.family, processor, policy.dtype)
    return policy, processor


def request(processor, ids, shown, *seeds, **more):
    ids = np.array(ids, np.int32)
    return Request(ids, seeds, inputs=processor.inputs(ids, shown), pictures={p.key: p for p in shown}, **more)


def stock_logps(stock, processor, prompt, shown, sample):
    ids, given = torch.from_numpy(np.concatenate([prompt, sample.ids]))[None].long(), {}
    if shown:
        images = [[picture.open() for picture in shown]]
        made = processor.processor(text=[processor.token * len(shown)], images=images, return_tensors="pt")
        kinds = (ids == processor.placeholder_id).long()
        given = {name: kinds if name.endswith("token_type_ids") else value for name, value in made.items()}
    logits = stock(**given | {"input_ids": ids, "attention_mask": None}).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0].detach()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in _DEFAULT else _LONG) for name in VISION_FAMILIES]
)
def test_episodes_have_the_stock_log_probs_and_each_picture_is_encoded_once(tmp_path, family):
    (policy, processor), stock = seeing(tmp_path, family), reference.load(tmp_path, AutoModelForImageTextToText)
    one, alike, tall = (processor.read(tiny_picture(*made)) for made in ((0, 24, 16), (1, 24, 16), (2, 12, 40)))
    banned = (*processor.reserved_ids, *range(20, 40))
    # Two pictures of one size under the same text, one picture after two texts, and a prompt that has none.
    starts = [([4, 5], [one]), ([4, 5], [alike]), ([6], [one]), ([4, 5], [])]
    for budget in (65536, 70 + 3 * len(processor.sequence(tall))):
        generator = LocalGenerator(policy, 999, budget)
        calls = [([*text, *(i for p in shown for i in processor.sequence(p)), 7], shown) for text, shown in starts]
        with mock.patch.object(policy.module, "encode", wraps=policy.module.encode) as encode:
            for turn in range(3):
                asked = [request(processor, *call, n, n + 9, episodes=(n, n + 9)) for n, call in enumerate(calls)]
                groups = generator.generate(asked, Sampling(6, 1.0, 0.9, (1,), banned_ids=banned))
                for (ids, shown), (_, sample) in zip(calls, groups, strict=True):
                    assert not np.isin(sample.ids, banned).any()
                    expected = stock_logps(stock, processor, ids, shown, sample)
                    np.testing.assert_allclose(sample.logps, expected, atol=5e-5, rtol=0)
                # The second turn shows a new picture. The third has another start, so the cached keys are of no use.
                later = [
                    [*ids, *s.ids, *processor.sequence(tall), 8] for (ids, _), (s, _) in zip(calls, groups, strict=True)
                ]
                calls = [
                    ([9, *ids], shown) if turn else (new, [*shown, tall])
                    for new, (ids, shown) in zip(later, calls, strict=True)
                ]
        assert encode.call_count == 3


def test_what_cannot_be_decoded_is_refused(tmp_path):
    policy, processor = seeing(tmp_path, "llava")
    picture, sampling = processor.read(tiny_picture(0, 16, 16)), Sampling(2, 1.0, 1.0, ())
    ids = processor.sequence(picture)
    with pytest.raises(UserError, match="ends with a picture"):
        LocalGenerator(policy, 99).generate([request(processor, [4, *ids], [picture], 0)], sampling)
    policy.sharded = True
    with pytest.raises(UserError, match="gather_weights=true"):
        LocalGenerator(policy, 99, gather_weights=False).generate(
            [request(processor, [*ids, 4], [picture], 0)], sampling
        )
