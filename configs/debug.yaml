# For any recipe: twenty steps, with nothing written.

train:
  stop_at_step: 20
  log_every_steps: 1
  checkpoint_dir: null
