"""Chooses what all of a run's models compute with: the attention kernel, and fused layers. It tells each choice."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from framework.config import Config
from framework.errors import UserError, first_line
from framework.model.compiled import compiler_failure
from framework.model.experts import describe_products
from framework.model.fused import fused_parts
from framework.model.loading import resolve_dtype
from framework.model.runner import ModelRunner
from framework.model.source import ModelSource
from framework.parallel.kernels import WIDEST_HEAD
from framework.parallel.kernels.check import AttentionShape
from framework.parallel.kernels.flash import FLASH
from framework.parallel.kernels.totals import fused_combine
from framework.parallel.mesh import Mesh, on_all
from framework.system.libraries import install_command
from framework.training.job import TrainerSpec

Note = Callable[[str], None]

# Calculated from an H100's data sheet: 67 TFLOP/s in float32, and 989 in bfloat16.
_TILED = "runs in plain torch, which is exact but ten or more times slower"
_COMPILERS = "install gcc, g++ and Python's headers"
_MISSING = "is not installed"
# On a CPU, compiling takes half a minute and saves a few percent. `auto` asks for such layers x width, and steps.
_LARGE_MODEL, _LONG_RUN = 2**13, 50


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
    if mesh.device.type == "cuda" and kernel != "tiled":
        _warn_of_slow_attention(spec, kernel, mesh.device, note)
    if _wants_fusing(spec, mesh.device) and (failure := _compiler_failure(mesh)):
        remedy = f"{_COMPILERS}, or set model.fused=false"
        if config.model.fused is True or config.model.liger:
            raise UserError(f"model.fused=true, but torch.compile fails ({failure}); {remedy}")
        cost = "twice the bytes or more outside its products"
        note(f"warning: torch.compile fails ({failure}), so each layer stays plain and moves {cost}; {remedy}")
    return kernel


def fuses(spec: TrainerSpec, mesh: Mesh) -> bool:
    """Whether the run's models get fused layers. Collective, since all ranks must run the same graph."""
    return _wants_fusing(spec, mesh.device) and not _compiler_failure(mesh)


def tiled_reasons(source: ModelSource, config: Config, dtype: torch.dtype) -> list[str | None]:
    """For each of `source.layer_configs`, why an H100 with the `fast` extra runs its attention in tiles, or None."""
    kernel = config.sp.kernel

    def reason(shape: AttentionShape) -> str | None:
        size = max(shape.size, shape.value_size)
        found = {
            "sp.kernel=tiled": kernel == "tiled",
            "model.dtype=float32": dtype == torch.float32,
            "a selection of keys": getattr(source.family, "selects_keys", False),
            f"heads of size {size}": size % 8 or size > WIDEST_HEAD,
            "soft caps": shape.soft_caps and kernel in FLASH and not FLASH[kernel].soft_caps,
        }
        return next(filter(found.get, found), None)

    layers = source.layer_configs
    return [reason(AttentionShape.of(c, dtype)) if hasattr(c, "num_attention_heads") else None for c in layers]


def describe_layers(policy: ModelRunner) -> str:
    """The start-up summary's lines on fused layers and routed experts."""
    parts = ", ".join([*fused_parts(policy.model), "the head"]) if policy.module.head.logits.fused else "none"
    products = describe_products(policy.model, policy.mesh.device, policy.dtype)
    return f"fused layers: {parts}" + f"\nexperts: {products}" * bool(products)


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
        remedy = f"; run `{install_command('fast')}`" * any(reason.endswith(_MISSING) for reason in reasons)
        note(f"warning: attention {_TILED}: {'; '.join(reasons)}{remedy}")
    return "tiled"


def _warn_of_slow_attention(spec: TrainerSpec, kernel: str, device: torch.device, note: Note) -> None:
    """Tells of the layers that the chosen kernel leaves to the tiled one, and of a faster kernel for this GPU."""
    reasons = tiled_reasons(spec.source, spec.config, resolve_dtype(spec.config.model, device))
    for reason in dict.fromkeys(filter(None, reasons)):
        layers = f" in {reasons.count(reason)} of {len(reasons)} layers" * (len(reasons) > 1)
        note(
            f"warning: no fused kernel takes {reason}, so attention{layers} {_TILED}; task=plan counts that, and "
            "sequence parallelism shares the work"
        )
    if isinstance(error := fused_combine(device), Exception):
        note(
            f"warning: Triton fails ({first_line(error)}), so attention's partial results are merged in plain torch, "
            f"which moves several times the bytes; {_COMPILERS}"
        )
    newer = torch.cuda.get_device_capability(device)[0] in FLASH["flash_attn_4"].generations
    if spec.config.sp.kernel == "auto" and kernel in ("torch", "flash_attn_2") and newer and not all(reasons):
        note(
            "warning: this is FlashAttention 2, which takes about 1.5 to 2 times as long on this GPU as its later "
            f"versions; run `{install_command('fast')}`"
        )


def _wants_fusing(spec: TrainerSpec, device: torch.device) -> bool:
    config, text = spec.config, spec.source.text_config
    if config.model.fused != "auto" or config.model.liger or device.type == "cuda":
        return bool(config.model.fused)
    size = getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0)
    lasts = config.task.trains and config.data.path is not None and (config.train.steps or _LONG_RUN) >= _LONG_RUN
    return lasts and size >= _LARGE_MODEL


def _compiler_failure(mesh: Mesh) -> str | None:
    return next(filter(None, mesh.world.gather_objects(compiler_failure(mesh.device))), None)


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
            return _Objection(_MISSING)
        return _Objection(f"does not import ({first_line(error)})", broken=True)
    try:
        mismatch = next(filter(None, (shape.mismatch(name, device) for shape in shapes)), None)
    except Exception as error:
        return _Objection(f"fails ({first_line(error)})", broken=True)
    return _Objection(f"differs from the tiled kernel ({mismatch})", broken=True) if mismatch else None
