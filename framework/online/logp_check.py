"""Compares a generator's log-probs with the trainer's. An engine with wrong weights raises no error of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from framework.data.example import Continuation, Example, Logps
from framework.errors import UserError
from framework.model.runner import ModelRunner
from framework.online.generation import Sample, Sampling

# Over fewer tokens, one unlucky rounding could decide a group's mean.
_ENOUGH_TOKENS = 64
_PROBE_TOKENS = 16


def allowed_gap(policy: ModelRunner, exact_engines: bool) -> float:
    """The default `max_logp_gap`: a mean difference in log-probs that rounding cannot explain."""
    quantized = getattr(policy.scorer.model, "is_loaded_in_4bit", False)
    return 0.01 if exact_engines and policy.dtype == torch.float32 and not quantized else 0.2


@dataclass
class LogpCheck:
    """The comparison of a generator's log-probs with the trainer's, on the first weights that it is given.

    A new adapter is zero, and so shows nothing of how adapters arrive. Under LoRA the comparison is therefore made once
    more, on the first weights that differ from those.
    """

    score: Callable[[Sequence[Example]], list[list[Logps]]]  # collective; the trainer's log-probs
    temperature: float  # at which it scores
    limit: float
    policy: ModelRunner | None = None
    _compared: list[list[float]] = field(default_factory=list, init=False)  # the adapter's norms at each comparison

    def is_due(self) -> bool:
        """Whether to compare on the weights that the generator has just been given. Collective."""
        policy = self.policy
        if len(self._compared) == (1 if policy is None or policy.adapter is None else 2):
            return False
        norms = [] if policy is None or policy.adapter is None else _trained_norms(policy)
        if norms in self._compared:
            return False
        self._compared.append(norms)
        return True

    def probe(self, sampling: Sampling) -> Sampling | None:
        """Settings for extra samples that can be compared, or None if those of `sampling` can be."""
        plain = replace(sampling, temperature=self.temperature, top_p=1.0, top_k=0, min_p=0.0)
        if plain == sampling:
            return None
        return replace(plain, max_new_tokens=min(sampling.max_new_tokens, _PROBE_TOKENS))

    def run(self, examples: Sequence[Example], groups: Sequence[Sequence[Sample]]) -> None:
        """Raises UserError if the mean gap passes the limit. Collective.

        A single group's gap counts too, since it may have come from the one wrong engine among many.
        """
        if any(sample.logps is None for group in groups for sample in group):
            return  # a subclass of a built-in back end may inherit the limit, and give no log-probs
        sampled = [
            replace(example, continuations=tuple(Continuation(s.ids, np.ones(len(s.ids), bool)) for s in group))
            for example, group in zip(examples, groups, strict=True)
        ]
        gaps = [
            np.abs(np.concatenate(logps) - np.concatenate([np.asarray(sample.logps, float) for sample in group]))
            for logps, group in zip(self.score(sampled), groups, strict=True)
        ]
        gap = np.max([np.concatenate(gaps).mean(), *(own.mean() for own in gaps if len(own) >= _ENOUGH_TOKENS)])
        if not gap <= self.limit:
            raise UserError(
                f"the generator's log-probs differ from the trainer's by {gap:.3g} a token, and rounding explains at "
                f"most {self.limit:g}, so it is not running the policy. An engine of its own may hold another "
                "model than model.path, or be unable to reload some of this family's weights: try generation=local. A "
                "model may also round too much in bfloat16: try model.dtype=float32. See docs/generation.md, or raise "
                "generation.max_logp_gap if you expect this, as after quantizing"
            )


def _trained_norms(policy: ModelRunner) -> list[float]:
    """The norm of each rank's share of each trained parameter. Collective."""
    shares = (getattr(part, "ds_tensor", part).detach() for part in policy.scorer.trained_parameters().values())
    norms = torch.stack([share.float().norm() for share in shares]).tolist()
    return [norm for theirs in policy.mesh.world.gather_objects(norms) for norm in theirs]
