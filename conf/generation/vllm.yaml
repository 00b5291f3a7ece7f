# Generate with a vLLM engine inside each training rank.
defaults:
  - _sampling
  - _self_
name: vllm
gpu_memory_utilization: null  # the engine's share of each GPU while it is awake; null is what the run's samples can fill, as far as that is free
max_model_len: null  # its context; null is the longest prompt plus max_new_tokens
tensor_parallel_size: 1  # consecutive ranks that share one engine
sleep: true  # give the engine's memory back during the update; `host` does so but keeps its weights on the host
max_logp_gap: null  # stop if the first log-probs are further than this from the trainer's; null: 0.01 in float32, else 0.2
engine_args: {}  # more arguments of vllm.LLM, as in {enforce_eager: true}
