# python -m trainloop recipes/pretrain_gpt.yaml configs/pretrain_nanogpt.yaml data.path=input.txt
#
# For pretrain_gpt: the settings of nanoGPT's CPU run on Shakespeare.

model:
  layers: 4
  heads: 4
  width: 128
  dropout: 0.0

optimizer:
  lr: 1e-3

scheduler:
  warmup_steps: 100

loader:
  batch_size: 12

train:
  max_steps: 2000
  checkpoint_dir: runs/nanogpt
