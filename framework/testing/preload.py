"""What the process that test ranks are forked from imports once, so that no rank pays for it."""

import gc
import importlib
from contextlib import suppress

from framework.system.libraries import quiet_libraries
from framework.system.process import spare_full_collections

_MODULES = (
    "deepspeed",
    "deepspeed.compile.backend",
    "peft",
    "framework.tasks.rank",
    "framework.tasks.train",
    "transformers.models.llama.modeling_llama",
)
# DeepSpeed and PEFT import these on first use. One that has moved, or lacks its library, costs only that time again.
_LATE_MODULES = (
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "peft.tuners.lora.bnb",
)

spare_full_collections()
quiet_libraries()
for _name in _MODULES:
    importlib.import_module(_name)
for _name in _LATE_MODULES:
    with suppress(ImportError):
        importlib.import_module(_name)
gc.freeze()  # DeepSpeed collects garbage often, and would walk all these modules each time
