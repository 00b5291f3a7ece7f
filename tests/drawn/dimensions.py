"""The dimensions of a drawn set-up: their values, the settings that each value stands for, and what cannot be combined.

A case is a value for each dimension and a seed, from which the rows and a second layout follow. The first value of a
dimension is its simplest, towards which a failing case shrinks. A value in `RARE` is drawn by the soak alone.
"""

from pathlib import Path

from tests.drawn.teaching import SYNCS
from tests.model.families import FAMILIES
from tests.model.long_families import LONG_FAMILIES
from tests.vision_models import VISION_FAMILIES

_PROBES, _TOYS = Path(__file__).with_name("probes.py"), Path(__file__).with_name("toys.py")
_STREAMS, _ROUTING = Path(__file__).with_name("streams.py"), Path(__file__).with_name("routing.py")
_OWNING, _TOP_ENTROPY = Path(__file__).with_name("owning.py"), Path(__file__).with_name("top_entropy.py")
_ADDITIONS = Path(__file__).with_name("additions.py")
_PPO = "algo=ppo algo.vf_coef=1 algo.cliprange_value=0.05 algo.critic_lr=null"
_TEACHING = Path(__file__).with_name("teaching.py")
_SCORED = f"reward.functions=['{_TOYS}:reward']"
_SAMPLING = "algo.num_generations=3 generation.max_new_tokens=6 generation.temperature=0.8 algo.routing_replay=false"
_ADAM = "optim.eps=1e-3 optim.weight_decay=0.1"
_CHECKPOINTED = "model.gradient_checkpointing=true model.keep_attention"
_LORA = "peft=lora peft.r=4 peft.alpha=8"
_SPREAD = f"'{Path(__file__).with_name('sources.py')}:spread'"
_SECOND = f"path:'{{rows}}.1.jsonl',rewards:['{_TOYS}:reward',{_SPREAD}],reward_weights:[0.5,2]"
_EVALUATING = "eval.every=1 eval.batch_size=2"
_SAVING = "checkpoint.every=1"

OFFLINE = {
    "sft": "algo=sft",
    "dpo": "algo=dpo algo.rpo_alpha=0.2",
    "kto": "algo=kto",
    "orpo": "algo=orpo",
    "pairs_probe": f"algo=dpo algo.loss='{_PROBES}:pairs_probe' algo.params.prompt=false",
    "reward": "algo=reward algo.center_rewards_coefficient=0.1",
    "distill_offline": "algo=distill_offline algo.beta=0.5 teacher.path='{teacher}'",
    "emphasised": f"algo=sft algo.loss='{_STREAMS}:emphasised'",
    "owning": f"algo=sft algo.loss='{_OWNING}:Owning'",
    "sft_with_prompts": "algo=sft algo.completion_only_loss=false",
    "ipo": "algo=ipo",
    "cpo": "algo=cpo",
    "simpo": "algo=simpo",
}
ONLINE = {
    "grpo": f"algo=grpo algo.beta=0.2 {_SCORED}",
    "dr_grpo": f"algo=dr_grpo {_SCORED}",
    "online_dpo": f"algo=online_dpo {_SCORED}",
    "rollouts_probe": f"algo=grpo algo.loss='{_PROBES}:rollouts_probe' {_SCORED}",
    "distill": "algo=distill teacher.path='{teacher}'",
    "ppo": f"{_PPO} algo.gamma=0.9 algo.lam=0.8 algo.kl_coef=0.1 {_SCORED}",
    "ppo_by_turn": f"{_PPO} algo.gamma=0.7 algo.lam=0.6 algo.gae_unit=turn algo.whiten_advantages=false "
    f"algo.critic_warmup=1 {_SCORED}",
    "top_entropy": f"algo=grpo algo.loss='{_TOP_ENTROPY}:top_entropy' {_SCORED}",
    "gspo": f"algo=gspo algo.epsilon=0.1 algo.epsilon_high=0.15 {_SCORED}",
    "dapo": f"algo=dapo algo.mask_truncated_completions=false algo.soft_punish_cache=0 {_SCORED}",
    "rloo": f"algo=rloo {_SCORED}",
}
# One family for each way in which tokens are mixed or routed.
_MECHANISMS = ["llama", "gemma2", "gpt_oss", "balanced_mixtral", "qwen3_next", "bamba", "lfm2", "deepseek_v32"]
_MECHANISMS += ["llama4_text", "gemma4_text"]
# These have pictures in their rows. One has further positions and deep features, and the other attends both ways.
SEEING = [f"{name}+pictures" for name in VISION_FAMILIES]
_MECHANISMS += ["qwen3_vl+pictures", "gemma3+pictures"]
_SPARSE = {"deepseek_v32", "glm_moe_dsa", "qwen4_text", "qwen4_moe_text"}
# These choose no experts and no keys, so rounding cannot send a token another way.
_SMOOTH = {"llama", "gemma2", "bamba", "lfm2", "qwen2", "qwen3", "mistral", "granite", "olmo2", "phi3"}
_SMOOTH |= {"qwen3_vl+pictures"}

DIMENSIONS = {
    "objective": OFFLINE | {name: f"{words} {_SAMPLING}" for name, words in ONLINE.items()},
    "family": dict.fromkeys([*_MECHANISMS, *FAMILIES, *LONG_FAMILIES, *SEEING], "model.path='{model}'"),
    # Data-parallel groups, times the ranks of each.
    "mesh": {name: f"sp.degree={name[-1]}" for name in ("1x1", "2x1", "1x2", "1x3", "2x2", "1x4", "3x1", "1x5")},
    "sp": {name: f"sp={name}" for name in ("none", "zigzag", "ring", "stripe", "llama3", "ulysses", "adaptive")}
    | {"hybrid": "sp=hybrid sp.ulysses_degree=2", "llama3_strided": "sp=llama3 sp.heads_k_stride=2"},
    "zero": {str(stage): f"zero=stage{stage}" for stage in range(4)},
    "collator": {name: f"collator={name}" for name in ("tree", "packed", "padded")},
    "packs": {"one": "", "several": "train.micro_tokens=24", "single_rows": "train.micro_tokens=1"},
    "checkpointing": {
        "off": "model.gradient_checkpointing=false",
        "keeping": f"{_CHECKPOINTED}=true",
        "recomputing": f"{_CHECKPOINTED}=false",
    },
    "mlp_chunks": {"off": "", "on": "model.mlp_chunk_tokens=12"},
    "head_chunks": {"off": "", "on": "model.head_chunk_tokens=5"},
    "offload": {
        "none": "",
        "optimizer": "zero.offload_optimizer=true",
        "weights": "zero.offload_optimizer=true zero.offload_params=true",
    },
    # A tiny model's matrices have 512 to 1,536 elements, and its norms 32.
    "buckets": {
        "one": "zero.bucket_size=1000000 zero.persistence_threshold=0",
        "several": "zero.bucket_size=3000 zero.persistence_threshold=600",
        "tiny": "zero.bucket_size=200 zero.persistence_threshold=0 zero.overlap_comm=false",
    },
    "rows": dict.fromkeys(("uneven", "one_long", "crumbs", "forest"), "data.path='{rows}' train.batch_size=4"),
    "adapter": {
        "none": "",
        "frozen": "model.freeze=[layers.0.*_proj,embed*]",
        "lora": _LORA,
        "lora_and_head": f"{_LORA} peft.modules_to_save=[lm_head] peft.use_rslora=true",
        "lora_merged": f"{_LORA} peft.merge=true",
    },
    "optimizer": {
        "sgd": "optim=sgd optim.max_grad_norm=0",
        "momentum": "optim=sgd optim.momentum=0.9 optim.max_grad_norm=0.2 schedule=linear "
        "optim.groups=[{{pattern:layers.1,lr:0.3}}]",
        "adamw": f"optim=adamw {_ADAM} optim.max_grad_norm=1",
        "muon": f"optim=muon {_ADAM} optim.max_grad_norm=0",
        "adamw_8bit": f"optim=adamw_8bit {_ADAM} optim.max_grad_norm=0",
    },
    # The rate of a loss's own parameters.
    "critic": {"shared": "", "own": "algo.critic_lr={critic_lr}"},
    "dtype": {"float32": "model.dtype=float32 train.steps=2", "bfloat16": "model.dtype=bfloat16 train.steps=1"},
    "kernel": {"auto": "", "tiled": "sp.kernel=tiled"},
    "layers": {"plain": "model.fused=false", "fused": "model.fused=true"},
    "thresholds": {"stock": "", "shrunk": ""},
    "reference": {name: f"reference={name}" for name in ("auto", "live", "cached")}
    | {"another": "reference.path='{teacher}'"},
    "evaluation": {
        "off": "",
        "on": f"data.eval_path='{{held_out}}' {_EVALUATING} eval.at_start=false",
        "sampled": f"data.eval_path.usual='{{held_out}}' data.eval_path.own='{{held_out}}' {_EVALUATING} "
        f"eval.at_start=false eval.sets.own.rewards=[{_SPREAD}] eval.sets.own.max_new_tokens=3",
    },
    "sources": {"one": ""}
    | {
        name: "data.path=['{rows}.0.jsonl',{{" + _SECOND + more + "}}]"
        for name, more in {"own_rewards": "", "own_agents": ",env:none"}.items()
    },
    # How the reference, or else the teacher, follows the policy.
    "following": {"fixed": ""}
    | {
        name: " ".join(f"{group}.sync_every={every} {group}.mix={mix}" for group in ("reference", "teacher"))
        + " teacher.path=policy"
        for name, (every, mix) in SYNCS.items()
    },
    "teacher_prompt": {"none": "", "column": "", "function": f"teacher.prompt='{_TEACHING}:hinted'"},
    "rollouts": {
        "none": "",
        "fresh": "",
        "two_passes": "algo.num_iterations=2",
        "two_steps": "algo.steps_per_generation=2",
        "lagged": "algo.rollout_lag=1",
        "episodes": f"algo.num_iterations=2 env=agent env.function='{_TOYS}:agent'",
        "roles": f"algo.num_iterations=2 env=agent env.function='{_TOYS}:players'",
    },
    "decoding": {"roomy": "", "cramped": "generation.max_batch_tokens=200 generation.gather_weights=false"},
    "reading": {"prepared": "", "streamed": "data.streaming=true"},
    "inputs": {"ids": "", "gains": f"model.family='{_STREAMS}:Amplified'"},
    "routing": {"own": "", "replayed": f"algo.routing_replay=auto generation.name='{_ROUTING}:Skewed'"},
    "output": {"free": "", "constrained": "generation.constraint={{regex:'[a-h]x[0-9a-c]{{1,2}}([.]y)?|[i-l]{{2}}'}}"},
    "extra": {"none": "", "samples": f"algo.extra_samples='{_ADDITIONS}:Earlier'"},
    "also": {
        "none": "",
        "dpo": "algo.also.pairs={{loss:dpo,path:'{rows}.pairs.jsonl',weight:0.5,batch_size:2,params:{{beta:0.4}}}}",
    },
    "callback": {"none": "", "steering": f"callbacks.names=['{_ADDITIONS}:Steering']"},
    # Who takes the steps: the command's loop, or a script that calls the trainer.
    "caller": {"loop": "", "script": ""},
    # How the run ends after its first step; a script just saves. It then resumes in another layout.
    "ending": {"none": "", "signal": "", "kill": _SAVING, "kill_in_save": _SAVING},
}
RARE = {
    "objective": {"sft_with_prompts", "ipo", "cpo", "simpo", "gspo", "dapo", "rloo"},
    "family": DIMENSIONS["family"].keys() - set(_MECHANISMS),
    "mesh": {"3x1", "1x5"},
    "sp": {"llama3_strided"},
    "adapter": {"lora_merged"},
}
LAYOUT = "mesh", "sp", "zero", "collator", "packs"
MEMORY = "checkpointing", "mlp_chunks", "head_chunks", "offload", "buckets"
# About how many times more CPU time a case takes with a value. The array has the costly ones as seldom as it can.
COSTS = {
    "family": {"deepseek_v32": 1.25, "gemma4_text": 1.4, "qwen3_vl+pictures": 1.45, "gemma3+pictures": 1.3},
    "mesh": {"2x1": 1.3, "1x2": 1.45, "1x3": 2.0, "2x2": 2.2, "1x4": 2.3},
    "zero": {"3": 1.45},
    "packs": {"single_rows": 1.25},
    "reference": {"cached": 1.15, "another": 1.2},
    "evaluation": {"on": 1.1, "sampled": 1.3},
    "rollouts": {"fresh": 1.3, "two_passes": 1.4, "two_steps": 1.3, "lagged": 1.45, "episodes": 1.7, "roles": 1.7},
    "decoding": {"cramped": 1.4},
    "reading": {"streamed": 1.1},
    "output": {"constrained": 1.15},
    "extra": {"samples": 1.3},
    "also": {"dpo": 1.2},
    "callback": {"steering": 1.1},
    "caller": {"script": 1.4},
    "ending": {"signal": 1.7, "kill": 2.1, "kill_in_save": 2.1},
}

# Sizes at which the code takes another path, and which tiny rows would never reach: `thresholds=shrunk`.
SHRUNK = {
    "framework.checkpoint.tensors._FILE_BYTES": 20_000,
    "framework.model.compiled.FEWEST_TOKENS": 4,
    "framework.model.export._FILE_BYTES": 20_000,
    "framework.model.packed_weights._SMALLEST": 1,
    "framework.parallel.kernels.plain._MASKED_QUERIES": 5,
    "framework.parallel.kernels.plain._PIECE": 100,
    "framework.parallel.kernels.plain.Tiled.side": 11,
    "framework.parallel.layout.CRUMB": 1,
    "framework.parallel.recurrence._FREE_PADDING": 2,
    "framework.parallel.recurrence._SHORT_TRUNK": 2,
    "framework.parallel.selection._TILE": 9,
    "framework.training.reference._FILE_TOKENS": 10,
    "framework.online.local.cache._TOKENS_FOR_A_STATE": 4,
    "framework.online.local.generator._STEPS": 3,
    "framework.online.local.mixers._MOST_KEYS": 16,
    "framework_plugins.models.gated_delta._CHUNK": 8,
    "framework_plugins.optimizers._CHUNK": 512,
}

_WITH_A_REFERENCE = {"dpo", "ipo", "kto", "pairs_probe", "grpo", "rloo", "online_dpo", "rollouts_probe", "ppo"}
_PER_TOKEN = {"grpo", "dr_grpo", "gspo", "dapo", "ppo_by_turn", "top_entropy"}
BY_AGENT = {"episodes", "roles"}
_TAUGHT = {"distill", "distill_offline"}
_NO_CLASSIFIER = {"bamba", "lfm2", "deepseek_v32", "llama4_text", "gemma4_text", "balanced_mixtral", "granite", "olmo2"}
_NO_CLASSIFIER |= LONG_FAMILIES.keys() | set(SEEING) - {"gemma3+pictures", "qwen3_5+pictures"}
_REPLAYED = {"gpt_oss", "balanced_mixtral", "mixtral", "qwen3_moe", "qwen3_next", "deepseek_v32", "granitemoehybrid"}
_NO_DENSE_MLP = {"gpt_oss", "balanced_mixtral", "mixtral", "qwen3_moe", "lfm2", "lfm2_moe", "granitemoehybrid"}
_REPLAYED.add("qwen3_vl_moe+pictures")
_NO_DENSE_MLP.add("qwen3_vl_moe+pictures")

# Each rule names the dimensions that it reads, and says whether their values go together.
RULES = [
    # What has no meaning, or what start-up refuses.
    lambda mesh, sp: (sp == "none") == mesh.endswith("x1") and (sp == "hybrid") == (mesh == "1x4"),
    lambda zero, offload: zero in {"none": "0123", "optimizer": "123", "weights": "3"}[offload],
    lambda zero, dtype: (zero, dtype) != ("0", "bfloat16"),
    lambda family, sp: family not in _SPARSE or sp not in ("ulysses", "hybrid"),
    lambda family, mlp_chunks: family not in _NO_DENSE_MLP or mlp_chunks == "off",
    lambda family, decoding: family not in SEEING or decoding == "roomy",
    lambda objective, rollouts: (objective in OFFLINE) == (rollouts == "none"),
    lambda objective, decoding: objective in ONLINE or decoding == "roomy",
    lambda objective, reference: objective in _WITH_A_REFERENCE or reference == "auto",
    lambda objective, reference: objective in OFFLINE or reference != "cached",
    lambda objective, following: following == "fixed" or objective in _WITH_A_REFERENCE | _TAUGHT,
    lambda reference, following: following == "fixed" or reference in ("auto", "live"),
    lambda objective, teacher_prompt: teacher_prompt == "none" or objective in _TAUGHT,
    lambda objective, following, teacher_prompt: (
        objective not in _TAUGHT or following == "fixed" or teacher_prompt != "none"
    ),
    lambda objective, rollouts: rollouts != "lagged" or objective in _PER_TOKEN,
    lambda objective, family: objective != "reward" or family not in _NO_CLASSIFIER,
    lambda objective, critic: critic == "shared" or objective in ("owning", "ppo", "ppo_by_turn"),
    lambda objective, adapter: (objective, adapter) != ("reward", "lora_and_head"),
    lambda caller, rollouts: caller == "loop" or rollouts in ("none", "fresh", "two_passes"),
    lambda reading, reference, caller: reading == "prepared" or (reference != "cached" and caller == "loop"),
    lambda caller, reference: caller == "loop" or reference != "cached",
    lambda caller, ending: caller == "loop" or ending in ("none", "signal"),
    lambda inputs, objective: inputs == "ids" or objective in ("sft", "emphasised", "sft_with_prompts"),
    lambda evaluation, objective: (evaluation, objective) != ("sampled", "reward"),
    lambda evaluation, inputs, caller: evaluation != "sampled" or (inputs, caller) == ("ids", "loop"),
    lambda sources, objective: sources == "one" or (objective in ONLINE and objective != "distill"),
    lambda sources, caller: sources == "one" or caller == "loop",
    lambda sources, rollouts, family: sources != "own_agents" or (rollouts == "episodes" and family not in SEEING),
    lambda extra, objective: extra == "none" or objective in ONLINE,
    lambda also, objective, reference: also == "none" or (objective != "reward" and reference != "cached"),
    lambda caller, extra: caller == "loop" or extra == "none",
    lambda caller, also: caller == "loop" or also == "none",
    lambda caller, callback: caller == "loop" or callback == "none",
    # What the reference, or the plugins and the script of these tests, have no version of.
    lambda inputs, family: inputs == "ids" or family in ("llama", "gemma2", "gpt_oss"),
    lambda caller, objective: caller == "loop" or objective not in ("rloo", "rollouts_probe", "ppo", "ppo_by_turn"),
    lambda objective, rollouts: (objective, rollouts) != ("ppo", "two_steps"),  # which are whitened together
    lambda objective, family: (objective, family) != ("ppo_by_turn", "balanced_mixtral"),
    lambda objective, rollouts: rollouts not in BY_AGENT or objective != "rollouts_probe",
    lambda family, rollouts: rollouts not in BY_AGENT or family != "balanced_mixtral",
    lambda family, rollouts: rollouts != "roles" or family not in SEEING,
    lambda extra, teacher_prompt, rollouts: rollouts != "roles" or (extra == "none" and teacher_prompt != "function"),
    lambda family, rollouts: not family.startswith(("smolvlm", "idefics3", "mistral3")) or rollouts != "episodes",
    lambda family, teacher_prompt: teacher_prompt == "none" or family not in (*SEEING, "balanced_mixtral"),
    lambda routing, family: routing == "own" or family in _REPLAYED,
    lambda routing, objective: routing == "own" or (objective in ONLINE and objective != "rollouts_probe"),
    lambda output, objective: output == "free" or (objective in ONLINE and objective != "rollouts_probe"),
    lambda output, family, rollouts: output == "free" or family not in SEEING or rollouts != "episodes",
    lambda extra, objective: extra == "none" or objective != "rollouts_probe",
    # Rollouts keep the reference of their round, while probes and further rows get that of their step.
    lambda also, following, rollouts: also == "none" or following == "fixed" or rollouts in ("none", "fresh"),
    lambda objective, following, rollouts: objective != "rollouts_probe" or following == "fixed" or rollouts == "fresh",
    lambda extra, routing, output: extra == "none" or (routing, output) == ("own", "free"),
    lambda extra, family, rollouts: extra == "none" or family not in SEEING or rollouts != "episodes",
    lambda extra, teacher_prompt, rollouts: extra == "none" or teacher_prompt == "none" or rollouts != "episodes",
    lambda also, routing, inputs: also == "none" or (routing, inputs) == ("own", "ids"),
    lambda also, family: also == "none" or family != "balanced_mixtral",
    # A few tokens give a gradient of low rank, and Muon makes the rounding in its other directions into an update.
    lambda optimizer, rows: (optimizer, rows) != ("muon", "crumbs"),
    lambda optimizer, family: optimizer != "muon" or not family.startswith("qwen4"),  # whose decay has such a gradient
    # In bfloat16 a case is one plain step, which is long enough to show in the rounded weights.
    lambda dtype, family: dtype == "float32" or family in _SMOOTH,
    lambda dtype, objective: dtype == "float32" or objective not in ("ppo_by_turn", "top_entropy"),
    lambda dtype, optimizer: dtype == "float32" or optimizer == "sgd",
    lambda dtype, critic: dtype == "float32" or critic == "shared",
    lambda dtype, rollouts: dtype == "float32" or rollouts in ("none", "fresh"),
    lambda dtype, evaluation: dtype == "float32" or evaluation == "off",
    lambda dtype, callback: dtype == "float32" or callback == "none",
    lambda dtype, ending: dtype == "float32" or ending == "none",
]


def words_of(case):
    words = [word for name, values in DIMENSIONS.items() for word in values[case[name]].split()]
    unread = ("reference.sync_every", "reference.mix") if case["objective"] in _TAUGHT else "teacher."
    return [word for word in words if not word.startswith(unread)]


def count_of_ranks(case):
    groups, degree = map(int, case["mesh"].split("x"))
    return groups * degree
