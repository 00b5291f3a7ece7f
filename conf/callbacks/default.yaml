names: []  # registered names such as early_stopping, file.py:name or package.module:name
params: {}  # each one's options under its name, as in {early_stopping: {patience: 5}}
