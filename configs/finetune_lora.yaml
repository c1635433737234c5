# python -m trainloop recipes/finetune_lm.yaml configs/finetune_lora.yaml
#
# For finetune_lm: trains low-rank adapters, and leaves the frozen model out of the checkpoints.

model:
  lora_rank: 16

optimizer:
  lr: 5e-4

train:
  save_frozen: false
  checkpoint_dir: runs/finetune_lora
