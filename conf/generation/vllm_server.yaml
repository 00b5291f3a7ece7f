# Generate with `vllm serve` processes; docs/generation.md has the command that starts one.
defaults:
  - _sampling
  - _self_
name: vllm_server
url: http://127.0.0.1:8000  # or a list
sync: auto  # how weights get there: adapter, nccl or folder; auto is the first of these that can work
folder: null  # for adapter and folder: one that the servers see under the same path; null is run.dir
host: null  # for nccl: rank 0's address; null is the one from which it reaches the first server
wait_seconds: 120  # for a server to come up, at the start and after a fault
timeout_seconds: 1200  # for one answer; at most 0.8 of run.timeout_seconds is used
retries: 2  # after a fault: wait for the servers, send the weights again and generate again
max_requests: 64  # groups that a rank has in flight; an episode's call counts as one sample of a group
max_logp_gap: null  # stop if the first log-probs are further than this from the trainer's; null: 0.01 in float32, else 0.2
