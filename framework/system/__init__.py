"""The process and its machine, with nothing that is particular to training.

- `disk`: writing files safely, where cached work is kept, and noticing damage to it.
- `model_files`: a model's files, from a folder or the hub.
- `terminal`, `redaction`: what is printed and written, and what is not.
- `libraries`: other libraries' logging, and optional dependencies.
- `process`, `signals`: the process, who started it, and stopping it.
- `seeds`: random numbers that do not depend on the layout.
- `bounds`: number types for settings.
"""
