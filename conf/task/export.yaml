# Turn a checkpoint into a model that from_pretrained loads, on the CPU.
name: export
checkpoint: null  # a checkpoint or a run's folder; null is the newest of this run
output: null  # a new folder; null is exports/step-<step> in the checkpoint's run
