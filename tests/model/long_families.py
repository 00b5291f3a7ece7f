"""A tiny model of each family that is built for long context. Chunks and budgets are shorter than the test rows.

Indexers have many heads, and their models no padding token, whose embedding is zero. Otherwise some scores are exactly
zero, and the stock class breaks such ties as it likes.
"""

_MIXED = ["linear_attention", "full_attention"]
_MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_n_groups": 3, "mamba_d_state": 5, "mamba_chunk_size": 16}
_MAMBA |= {"mamba_expand": 3, "time_step_limit": (0.3, 1.5)}
_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_INDEXED = _LATENT | _ROUTED | {"q_lora_rank": 24, "index_topk": 6, "index_head_dim": 16, "index_n_heads": 32}
_INDEXED |= {"pad_token_id": None}
_KIMI = {"linear_head_dim": 8, "linear_num_heads": 3, "mlp_layer_types": ["dense", "sparse"]}
_QWEN4 = _DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 1, 1]},
    "pad_token_id": None,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_head_dim": 16,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 4, "split_ngram_parts": 2, "shared_expert_intermediate_size": 16}

LONG_FAMILIES = {
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 5, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 16, "time_step_max": 1.0, "time_step_min": 0.1},
    "granitemoehybrid": _MAMBA
    | {"layer_types": _MIXED, "num_local_experts": 4, "shared_intermediate_size": 16, "logits_scaling": 2.0},
    "falcon_h1": _MAMBA
    | {"mamba_d_ssm": 96, "lm_head_multiplier": 0.6, "ssm_in_multiplier": 0.7, "key_multiplier": 1.4}
    | {"ssm_multipliers": [0.5, 1.5, 0.8, 1.2, 0.9]},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": _EXPERTS | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "olmo_hybrid": _DELTA | {"layer_types": _MIXED},
    "kimi_linear": _LATENT | _KIMI | _EXPERTS | {"layer_types": _MIXED, "num_experts_per_token": 2},
    "deepseek_v32": _INDEXED | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _INDEXED | {"first_k_dense_replace": 1, "indexer_types": ["full", "shared"], "v_head_dim": 24},
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _EXPERTS | _NGRAMS,
    "llama4_text": {"attention_chunk_size": 7, "floor_scale": 3, "attn_scale": 0.5, "no_rope_layer_interval": 2}
    | {"num_local_experts": 3, "intermediate_size_mlp": 48, "interleave_moe_layer_step": 2},
    "gemma4_text": {"use_bidirectional_attention": "vision", "sliding_window": 5, "num_kv_shared_layers": 2}
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 44, "hidden_size_per_layer_input": 16},
    "stablelm": {"qk_layernorm": True},
    "nemotron": {},
}
# The text parts of those that exist only with a vision tower.
TEXT_PARTS = {
    "glm5_next": _INDEXED
    | _KIMI
    | {"layer_types": ["linear_attention", "indexed_attention"], "qk_rope_head_dim": 0, "index_kpool": 3}
    | {"hc_mult": 2, "hc_sinkhorn_iters": 2},
}
