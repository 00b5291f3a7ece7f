"""Chooses the attention kernel that all of a run's models use."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from framework.errors import UserError, first_line
from framework.model.loading import (
    resolve_dtype,
)
from framework.model.source import ModelSource
from framework.parallel.kernels import WIDEST_HEAD
from framework.parallel.kernels.check import AttentionShape
from framework.parallel.kernels.flash import FLASH
from framework.parallel.mesh import Mesh, on_all
from framework.training.job import TrainerSpec

Note = Callable[[str], None]


class _Objection(NamedTuple):
    """Why a rank cannot use a kernel."""

    reason: str
    broken: bool = False  # it is installed and should have worked, which is worth a warning


def choose_kernel(spec: TrainerSpec, mesh: Mesh, note: Note) -> str:
    """The kernel for the run's models, by `sp.kernel`. It needs no weights. Collective.

    A family with kernels of its own may have `check_kernels(device, training)`, which refuses or gives a warning.
    """
    config = spec.config
    if check := getattr(spec.source.family, "check_kernels", None):
        warnings = on_all(mesh.world, lambda: check(mesh.device, config.task.trains))
        for warning in dict.fromkeys(filter(None, warnings)):
            note(f"warning: {warning}")
    models = [(source, config.model) for source in (spec.source, spec.reference_source())]
    models += [(source, config.teacher.settings(config.model)) for source in spec.teacher_sources().values()]
    shapes = dict.fromkeys(shape for s, how in models for shape in _shapes(s, resolve_dtype(how, mesh.device)))
    kernel = best_kernel(config.sp.kernel, shapes, mesh, note)
    library = config.sp.backend != "native" and mesh.sp.size > 1
    note(f"attention kernel: {kernel}" + f"; packs go through {config.sp.backend}'s own" * library)
    return kernel


def best_kernel(setting: str, shapes: Collection[AttentionShape], mesh: Mesh, note: Note) -> str:
    """The first kernel that `setting` allows and no rank objects to. Raises UserError if a named one fails."""
    if setting == "tiled":
        return setting
    reasons = []
    for name in FLASH if setting == "auto" else [setting]:
        everyone = mesh.world.gather_objects(_objection(name, shapes, mesh.device))
        objections = {rank: objection for rank, objection in enumerate(everyone) if objection}
        if not objections:
            return name
        FLASH[name].unload()
        rank = max(objections, key=lambda rank: objections[rank].broken)
        some = len(objections) < len(everyone)
        reasons.append(f"{name} {objections[rank].reason}" + f" on rank {rank}" * some)
        if setting != "auto":
            raise UserError(f"sp.kernel={reasons[-1]}; use sp.kernel=auto, or see docs/parallelism.md")
        if objections[rank].broken or some:
            note(f"warning: the attention kernel {reasons[-1]}; taking the next")
    if mesh.device.type == "cuda":
        note(f"warning: attention runs in plain torch, which is exact but slow: {'; '.join(reasons)}")
    return "tiled"


def _shapes(source: ModelSource, dtype: torch.dtype) -> list[AttentionShape]:
    """A model's kinds of attention. A few layers with wide heads, as in Gemma 4, do not cost the rest their kernel."""
    shapes = [
        AttentionShape.of(config, dtype) for config in source.layer_configs if hasattr(config, "num_attention_heads")
    ]
    return [shape for shape in shapes if shape.size <= WIDEST_HEAD] or shapes


def _objection(name: str, shapes: Collection[AttentionShape], device: torch.device) -> _Objection | None:
    kernel = FLASH[name]
    if obstacle := next(filter(None, (shape.obstacle(name, device) for shape in shapes)), None):
        return _Objection(obstacle)
    try:
        kernel.load()
    except Exception as error:  # a build for another torch or GPU fails in many ways
        if isinstance(error, ModuleNotFoundError) and f"{kernel.module}.".startswith(f"{error.name}."):
            return _Objection("is not installed")
        return _Objection(f"does not import ({first_line(error)})", broken=True)
    try:
        mismatch = next(filter(None, (shape.mismatch(name, device) for shape in shapes)), None)
    except Exception as error:
        return _Objection(f"fails ({first_line(error)})", broken=True)
    return _Objection(f"differs from the tiled kernel ({mismatch})", broken=True) if mismatch else None
