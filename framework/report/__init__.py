"""What a run tells its user.

- `run_folder`: the folder's config, logs and lock.
- `log_lines`: reading and cutting its logs, damaged ones too.
- `rollout_lines`: how much of a rollout is logged.
- `samples_file`: the samples of `task=generate`, and how far they have come.
- `model_folder`: whether a saved model is whole, and putting one in the place of another.
- `ownership`: tells what a run wrote from a user's file of the same name.
- `model_card`: the README.md of a saved model.
- `leading`: which metrics matter most for a run.
- `metrics_log`: hands each step's figures to the folder, the display and the tracker.
- `tracking`: the interface of a tracker, and the thread that feeds one.
- `rank_log`, `failure`: each rank's log, status.json, and what ended a run in words.
- `html`: report.html.
"""
