# python -m trainloop recipes/gan.yaml
#
# The subclassing example: a GAN learns a ring of eight blobs. Its pictures are in TensorBoard.

model:
  _target_: gan.mlp
  outputs: 2

optimizer:
  _target_: torch.optim.Adam
  lr: 1e-3
  betas: [0.5, 0.999]

loader:
  _target_: trainloop.SeededLoader
  dataset: {_target_: gan.ring, size: 51_200}
  batch_size: 256
  drop_last: true
  num_workers: 0

trainer:
  _target_: gan.GanTrainer
  critic: {_target_: gan.mlp, inputs: 2, outputs: 1}
  critic_lr: 2e-3
  ema_decay: 0.99

train:
  epochs: 10
  checkpoint_dir: runs/gan
