dir: null  # null is runs/<algo>-<hash of the config>
resume_from: null  # a checkpoint or a run's folder, to branch from; its settings hold unless you give others
inherit: true  # false starts a branch from the defaults, and not from its run's settings
allow_edits: false  # go on with a run although your code, or an option that is stored as a digest, has changed
demo: false  # with no data.path, use the generated task for your own model.path or env too
metric: loss  # its last value is what a job gives to Hydra's sweeper
sweep: null  # the name that groups runs in a tracker; a sweep sets it
notes: null  # your own words on the run, for its report and the tracker
tags: []  # your own labels, for the same and for the model's card
timeout_seconds: 1800  # how long a rank waits for the others in one collective
max_skipped_steps: 5  # stop after this many steps in a row with a loss or gradient that is not finite
rollouts: full  # compact leaves prompts and token ids out of rollouts.jsonl and eval_rollouts.jsonl
profile: []  # steps of which each rank writes a torch profiler trace to profile/, as in [3]
