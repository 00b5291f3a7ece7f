path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder; an adapter's folder continues that adapter
revision: null  # a branch, tag or commit of a hub model
family: null  # a model plugin, by name or as file.py:name; null chooses by the config's model_type
dtype: auto  # float32 or bfloat16; auto is bfloat16 on GPUs that have it
gradient_checkpointing: ${demo:false,true}  # run each layer again in backward, and keep only its input
keep_attention: auto  # checkpointing also keeps attention's result: true, false, or auto where there is room
offload_activations: false  # keep each checkpointed layer's input in host memory
fused: auto  # compiled norms, RoPE, MLPs and head: true, false, or auto for GPUs and larger CPU runs
liger: false  # true is the same as fused=true
freeze: []  # parameters that are not trained, by pattern, as in [embed_tokens, 'layers.[0-7]', routers]
disable_dropout: true  # with dropout on, the update depends on the layout
startup_check: true  # compare a tiny pack with the stock forward pass
head_chunk_tokens: 1024  # logits exist for this many targets at a time
mlp_chunk_tokens: null  # MLPs and norms run this many tokens at a time; 0 is never, null 8192 on a rank of over 16384
config_overrides: {}  # changes to the model's config, such as rope_parameters
