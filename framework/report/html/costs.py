"""Where a run's time went, and what sharing prefixes saved it."""

from dataclasses import dataclass

from framework.report.html.curves import Curves

_ON_THE_TRAINER = {"time/weight_sync": "sending weights", "time/scoring": "scoring", "time/update": "the update"}
_IN_TURN = {"time/generation": "generation", "time/rewards": "rewards", **_ON_THE_TRAINER}
_OVERLAPPED = {"time/trainer_wait": "waiting for samples", **_ON_THE_TRAINER}
_VISIBLE = 0.0005  # of a step


@dataclass(frozen=True)
class Costs:
    """Sums over all of a run's steps."""

    steps: int
    seconds: float
    phases: dict[str, float]  # the seconds of each, which add up to the steps'
    computed: int
    unshared: int  # the tokens of the same steps with every sequence on its own; 0 if the run did not log them
    peak_bytes: float | None

    @classmethod
    def of(cls, curves: Curves) -> "Costs":
        def total(name: str) -> float:
            return sum(value for _, value in curves.get(name, ()))

        seconds = total("step_seconds")
        # Phases that add up to more than the steps ran beside them, and then only the wait for them was spent.
        names = _OVERLAPPED if sum(map(total, _IN_TURN)) > seconds else _IN_TURN
        phases = {label: total(name) for name, label in names.items()}
        phases["the rest"] = seconds - sum(phases.values())
        unshared = dict(curves.get("unshared_tokens", ()))
        return cls(
            len(curves.get("step_seconds", ())),
            seconds,
            {label: spent for label, spent in phases.items() if spent > _VISIBLE * seconds},
            int(sum(tokens for step, tokens in curves.get("tokens", ()) if step in unshared)),
            int(sum(unshared.values())),
            max((value for _, value in curves.get("peak_memory_bytes", ())), default=None),
        )
