# Evaluate model.path on the evaluation sets, without training.
name: eval
