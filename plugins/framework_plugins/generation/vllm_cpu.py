"""For a CPU build of vLLM. Importing this module makes the weights of engines that load afterwards replaceable.

By default such an engine repacks its weights for oneDNN, and an update then succeeds without reaching the packed copy.
"""

import vllm._custom_ops

vllm._custom_ops._supports_onednn = False


class ReplaceableWeights:
    """Name this as `--worker-extension-cls`, and each worker imports this module before it loads the model."""
