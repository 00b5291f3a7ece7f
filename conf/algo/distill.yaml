# @package _global_
# On-policy distillation: the policy samples, and learns the distribution that teacher.path has at each token.
defaults:
  - _online
  - _self_
algo:
  name: distill
  num_generations: 1
  beta: 1.0  # of the generalised JSD: 1 is the reverse KL, and 0 the forward KL
  sampled_token: false  # estimate the reverse KL from the sampled tokens alone
optim:
  lr: ${demo:2.0e-5,1.0e-6}
