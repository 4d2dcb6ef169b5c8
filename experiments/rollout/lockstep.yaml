# Each batch is sampled by the weights that train on it, and a run repeats exactly.
max_staleness: 0
