# The model that algo=distill imitates. It may be of another size and family, with the same tokenizer.
path: null  # a hub id or a folder; or several, as {math: ..., code: ...}
column: teacher_id  # with several, the column that names each row's
family: null  # a model plugin; null chooses by the config's model_type
dtype: auto  # float32 or bfloat16; auto is model.dtype
config_overrides: {}  # changes to its config; model.config_overrides does not reach it
