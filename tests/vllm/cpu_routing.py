"""Lets the CPU build report routing. vLLM wires that only into its second model runner, which needs Triton.

This gives the first runner the same three calls; the capture, the store beside the prefix cache and the scheduler stay
stock. Start an engine inside `allowed()`, or a server as `python -m tests.vllm.cpu_routing serve ...`.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker import cpu_model_runner


class Runner(cpu_model_runner.CPUModelRunner):
    connector = pending = None

    def initialize_kv_cache(self, kv_cache_config, *arguments, **options):
        super().initialize_kv_cache(kv_cache_config, *arguments, **options)
        if self.vllm_config.aux_output_config.enabled:
            self.connector = get_aux_output_connector(self.get_model(), self.vllm_config, kv_cache_config)

    def execute_model(self, scheduled, *arguments):
        if self.connector is None:
            return super().execute_model(scheduled, *arguments)
        self.connector.begin_step(scheduled.aux_output_connector_metadata)
        output = super().execute_model(scheduled, *arguments)
        if scheduled.total_num_scheduled_tokens:
            names = list(self.input_batch.req_ids)
            starts = np.cumsum([0, *(scheduled.num_scheduled_tokens[name] for name in names)])
            done = self.input_batch.num_computed_tokens_cpu[: len(names)].copy()
            batch = SimpleNamespace(req_ids=names, query_start_loc_np=starts, num_computed_tokens_np=done)
            self.pending = self.connector.prepare_output(batch)
        return output

    def sample_tokens(self, *arguments):
        output, pending, self.pending = super().sample_tokens(*arguments), self.pending, None
        if pending is not None:
            sampled = np.array([len(ids) for ids in output.sampled_token_ids])
            pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output


def allowed():
    patches = ExitStack()
    patches.enter_context(mock.patch.object(VllmConfig, "_verify_aux_output_compatibility"))
    patches.enter_context(mock.patch("vllm.v1.worker.cpu_worker.CPUModelRunner", Runner))
    return patches


if __name__ in ("__main__", "__mp_main__"):
    PATCHES = allowed()
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
