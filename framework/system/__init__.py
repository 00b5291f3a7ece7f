"""The process and its machine, with nothing that is particular to training.

- `disk`, `cache`, `seal`: writing files safely, where cached work is kept, and noticing damage to it.
- `model_files`: a model's files, from a folder or the hub.
- `terminal`, `display`, `quiet`, `redaction`: what is printed, and what is not.
- `signals`, `threads`, `rank_env`, `garbage_collection`: the process, and who started it.
- `seeds`: random numbers that do not depend on the layout.
- `plugin_state`: what a plugin may keep in a checkpoint.
- `extras`: optional dependencies.
"""
