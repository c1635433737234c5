# python -m trainloop recipes/pretrain_gpt.yaml
#
# A small character-level GPT. It needs no download, and learns in half a minute on two cores.

data:
  _target_: pretrain_gpt.Corpus
  # A UTF-8 text file. null takes the language reference that ships with Python.
  path: null
  context: 64

model:
  _target_: pretrain_gpt.GPT
  corpus: ${data}
  layers: 2
  heads: 4
  width: 64
  dropout: 0.05

optimizer:
  _target_: pretrain_gpt.adamw
  lr: 1e-2
  betas: [0.9, 0.99]
  weight_decay: 0.1

scheduler:
  _target_: trainloop.schedules.warmup_cosine
  warmup_steps: 30
  final_ratio: 0.1

loader:
  _target_: trainloop.SeededLoader
  dataset: {_target_: pretrain_gpt.Passages, corpus: "${data}", split: train}
  batch_size: 32
  num_workers: 0

eval_loader:
  _target_: trainloop.SeededLoader
  dataset: {_target_: pretrain_gpt.Passages, corpus: "${data}", split: validation}
  batch_size: 64
  shuffle: false

trainer:
  _target_: pretrain_gpt.SamplingTrainer

train:
  max_steps: 600
  clip_grad_norm: 1.0
  checkpoint_dir: runs/pretrain_gpt
