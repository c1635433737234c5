# python -m trainloop recipes/mrpc_bert.yaml configs/mrpc_smoke.yaml
#
# For mrpc_bert: runs in seconds without GLUE, on a tiny BERT and 48 model-written, model-labelled
# pairs. It shows that the recipe works; its scores mean nothing.

data:
  dir: ${recipe_dir}/mrpc_smoke

model:
  name: google/bert_uncased_L-2_H-128_A-2

optimizer:
  lr: 5e-4

scheduler:
  warmup_steps: 2

loader:
  batch_size: 8
