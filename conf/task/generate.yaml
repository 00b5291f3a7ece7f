# @package _global_
# Draw samples, or run episodes, for every row of data.path, and write them to <run.dir>/samples.jsonl.
task:
  name: generate
  keep: null  # best writes each row's best sample to best.jsonl; pairs writes its best and worst to pairs.jsonl
  min_reward: null  # leave out of those files a row whose best reward, the weighted sum, is lower; null goes by what is solved
algo:
  num_generations: 8  # samples for each row, under any algorithm
