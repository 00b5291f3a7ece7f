# Event files in <run.dir>/tensorboard.
name: tensorboard
