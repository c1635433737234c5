# python -m trainloop recipes/finetune_lm.yaml
#
# Fine-tunes a causal language model on your files, packed into sequences. Needs the `lm` extra.

data:
  # Each has a path, a weight in the mix, and for JSON Lines the `field` with the text.
  sources:
    # A .txt or .jsonl file, or a pattern. null takes the language reference that ships with Python.
    main: {path: null, weight: 1}
  # Tokens in a sequence.
  context: 256

model:
  _target_: finetune_lm.language_model
  name: HuggingFaceTB/SmolLM2-135M
  lora_rank: null
  # Activation checkpointing: less memory, and a third more arithmetic.
  recompute: false

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-4
  betas: [0.9, 0.95]

scheduler:
  _target_: trainloop.schedules.warmup_cosine
  warmup_steps: 10
  final_ratio: 0.1

loader:
  _target_: finetune_lm.loader
  split: train
  sources: ${data.sources}
  tokenizer: ${model.name}
  context: ${data.context}
  batch_size: 1

eval_loader:
  _target_: finetune_lm.loader
  split: validation
  sources: ${data.sources}
  tokenizer: ${model.name}
  context: ${data.context}
  batch_size: ${loader.batch_size}

train:
  max_steps: 200
  # Over all processes, so the run is the same on any number up to this.
  batches_per_step: 8
  clip_grad_norm: 1.0
  eval_every_steps: 50
  save_every_steps: 50
  keep_last: 2
  checkpoint_dir: runs/finetune_lm
