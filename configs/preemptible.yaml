# For any recipe, on machines that can vanish without a signal: lose at most two minutes, and keep
# the disk from filling.

train:
  save_every_minutes: 2
  keep_last: 3
