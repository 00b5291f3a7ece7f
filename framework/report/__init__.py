"""What a run tells its user.

- `run_folder`: the folder's config, logs and lock.
- `samples_file`: the samples of `task=generate`, and how far they have come.
- `metrics_log`: hands each step's figures to the folder, the display and the tracker, and says which matter most.
- `tracking`: the interface of a tracker, and the thread that feeds one.
- `rank_log`: each rank's log, status.json, and what ended a run in words.
- `model_card`: the README.md of a saved model, and settings as they are shared.
- `html`: report.html.
"""
