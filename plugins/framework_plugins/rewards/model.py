"""A sequence-classification model as a reward."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from framework.data.tokenize.encoder import SampleEncoder
from framework.errors import UserError, first_line
from framework.online.rewards import completion_text
from framework.plugin import NonNegativeInt, PositiveInt


def _readable(path: str) -> str:
    """Validates the `path` option, so that a wrong one is found before any weights load."""
    path = os.path.expanduser(path)  # noqa: PTH111 (a hub id is no path)
    try:
        AutoConfig.from_pretrained(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"it cannot be read ({first_line(error)}); give a model's folder or its hub id") from error
    return path


class RewardModel:
    """A reward that is one logit of a sequence classifier.

    Each rank holds a copy, and scores its own samples. A sample is rendered as a side of a pair is in `algo=reward`.
    """

    model_options = ("path",)
    memory_options = ("max_batch_tokens",)

    def __init__(
        self,
        path: Annotated[str, AfterValidator(_readable)],
        label: NonNegativeInt | None = None,
        dtype: Literal["auto", "float32", "bfloat16"] = "auto",
        max_batch_tokens: PositiveInt = 8192,
        overlong: Literal["error", "skip", "truncate"] = "error",
        offload: bool = False,
        pictures: Literal["error", "omit"] = "error",
    ) -> None:
        cuda = torch.cuda.is_available()
        self._device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda else "cpu")
        self._tokenizer = AutoTokenizer.from_pretrained(path, truncation_side="left")
        if dtype == "auto":
            dtype = "bfloat16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        with torch.random.fork_rng(devices=[]):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"the reward model {path} has no weights for {missing[0]}, so its scores would be random; give a model "
                "that was trained for sequence classification"
            )
        labels = model.config.num_labels
        if (labels > 1 and label is None) or (label or 0) >= labels:
            raise UserError(
                f"the reward model {path} has {labels} outputs; set its `label` to one of 0 to {labels - 1}"
            )
        self._model = model.eval().requires_grad_(False).to("cpu" if offload else self._device)
        config = model.config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        context = getattr(config, "max_position_embeddings", None) or self._tokenizer.model_max_length
        # An encoder's table of positions can have rows that no token reaches; its tokenizer knows the true limit.
        self._limit = context if self._tokenizer.chat_template else min(context, self._tokenizer.model_max_length)
        self._encoder = SampleEncoder(path, self._tokenizer)
        self._at_eos = getattr(model.config, "score_at_eos", False)  # where a model from `algo=reward` reads plain text
        self._label, self._budget, self._overlong, self._offload = label or 0, max_batch_tokens, overlong, offload
        self._omits_pictures = pictures == "omit"

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | None]:
        read = [list(map(_without_pictures, given)) for given in (prompts, completions)]
        if read != [list(prompts), list(completions)]:
            if not self._omits_pictures:
                raise UserError(
                    "a sample has pictures, and a reward model reads only text; set its `pictures` to omit, to score "
                    "the text alone, or use a reward function that takes `images`"
                )
            prompts, completions = read
        columns = {name: values for name, values in columns.items() if isinstance(values, list)}
        sequences = [
            self._encode(prompt, completion, {name: values[index] for name, values in columns.items()})
            for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        scores: dict[int, float] = {}
        self._model.to(self._device)
        for batch in self._batches(sequences):
            lengths = torch.tensor([len(sequences[index]) for index in batch])
            rows = [torch.tensor(sequences[index]) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._pad or 0)
            mask = torch.arange(ids.shape[1]) < lengths[:, None]
            logits = self._model(input_ids=ids.to(self._device), attention_mask=mask.long().to(self._device)).logits
            scores.update(zip(batch, logits[:, self._label].tolist(), strict=True))
        if self._offload:
            self._model.to("cpu")
        return [scores.get(index) for index in range(len(sequences))]

    def _encode(self, prompt: Any, completion: Any, columns: Mapping[str, Any]) -> list[int]:
        """The token ids of a prompt and its completion; empty if they are too long and are to be skipped."""
        if prompt is None:
            raise UserError("a reward model reads text, and the row has only token ids; give it a `prompt` column")
        cut = {"truncation": True, "max_length": self._limit} if self._overlong == "truncate" else {}
        if self._tokenizer.chat_template and self._encoder.is_chat(prompt):
            ids = self._encoder.chat(prompt, completion, columns)
        elif self._at_eos:
            ids = self._encoder.plain(_plain(prompt, completion))
        else:
            ids = self._tokenizer(_plain(prompt, completion), **cut)["input_ids"]
        ids = ids[-self._limit if cut else 0 :]
        if len(ids) > self._limit and self._overlong == "error":
            raise UserError(
                f"a prompt and its completion have {len(ids)} tokens, and the reward model takes {self._limit}; set "
                "its `overlong` to truncate (the start is lost) or to skip"
            )
        return ids if len(ids) <= self._limit else []

    def _batches(self, sequences: Sequence[list[int]]) -> Iterator[list[int]]:
        """Indices of sequences of like length; one at a time if there is no padding token to show where each ends."""
        waiting = [index for index, ids in enumerate(sequences) if ids]
        waiting.sort(key=lambda index: -len(sequences[index]))
        while waiting:
            size = 1 if self._pad is None else max(self._budget // len(sequences[waiting[0]]), 1)
            yield waiting[:size]
            waiting = waiting[size:]


def _without_pictures(said: Any) -> Any:
    def text(message: Any) -> Any:
        parts = message.get("content")
        if not isinstance(parts, list) or not any("image_url" in part for part in parts if isinstance(part, dict)):
            return message
        return message | {"content": "".join(part.get("text", "") for part in parts)}

    return list(map(text, said)) if isinstance(said, list) else said


def _plain(prompt: Any, completion: Any) -> str:
    if isinstance(prompt, list):
        return "\n\n".join(completion_text([message]) for message in prompt + completion)
    return str(prompt + completion)
