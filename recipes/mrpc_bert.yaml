# python -m trainloop recipes/mrpc_bert.yaml
#
# Fine-tunes BERT to tell whether two sentences are paraphrases. Needs the `mrpc` extra.

data:
  # A folder with GLUE's files or the original release. null downloads GLUE from the hub.
  dir: ${oc.env:MRPC_DIR,null}
  # The first so many pairs. null takes all 3,668 and 408.
  train_size: null
  eval_size: null

model:
  _target_: mrpc_bert.classifier
  name: google-bert/bert-base-cased

optimizer:
  _target_: torch.optim.AdamW
  lr: 2e-5
  fused: true

scheduler:
  _target_: trainloop.schedules.warmup_linear
  warmup_steps: 100

loader:
  _target_: mrpc_bert.loader
  split: train
  folder: ${data.dir}
  size: ${data.train_size}
  tokenizer: ${model.name}
  batch_size: 16

eval_loader:
  _target_: mrpc_bert.loader
  split: dev
  folder: ${data.dir}
  size: ${data.eval_size}
  tokenizer: ${model.name}
  batch_size: 32

trainer:
  _target_: mrpc_bert.ParaphraseTrainer

train:
  seed: 42
  epochs: 3
  checkpoint_dir: ckpt
