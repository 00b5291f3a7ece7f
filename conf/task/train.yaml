# Train, and write the model to <run.dir>/final.
name: train
