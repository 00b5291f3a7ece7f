path: null  # a file, folder, glob or hub id; null is a small generated task
eval_path: null
max_length: null  # prompt plus one continuation; null is the model's context
columns: {}
