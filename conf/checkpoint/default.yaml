# A checkpoint is also saved on SIGTERM, SIGHUP, SIGUSR2 and Ctrl-C.
every: null  # steps between checkpoints; null or 0 is never
every_minutes: 30  # the longest time between checkpoints; null is no limit
at_end: true  # after the last step too, so that run.resume_from can take the run further
keep: 2  # older ones are deleted
export_every: null  # steps between models in <run.dir>/exports, which are never deleted
best_metric: null  # keep the model with the best value, as of eval/loss, in <run.dir>/best
best_mode: auto  # min or max; auto goes by the name, as loss, kl, reward or accuracy, and refuses one that does not say
