# A new order in each epoch, from train.seed.
name: shuffled
