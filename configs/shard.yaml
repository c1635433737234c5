# For any recipe: each process keeps a part of the weights, the gradients and the optimizer.

train:
  shard: true
