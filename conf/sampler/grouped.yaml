# A new order in each epoch, in which rows with a long common prefix stay in the same step, so that it is computed once.
name: grouped
