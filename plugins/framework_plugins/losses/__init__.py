"""The built-in objectives.

- `sft`, `kto`: on single completions.
- `preference`, `reference_free`: on pairs, with and without a reference; `pairwise` is what they share, and
  `dpo_types` has DPO's variants.
- `reward`: a reward model's, on scored pairs.
- `distillation`: against a teacher.
- `policy_gradient`, `rloo`: on rollouts; `clipping` is what they share.
"""
