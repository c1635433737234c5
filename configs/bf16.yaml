# For any recipe, on a GPU or CPU with bfloat16: mixed precision.

train:
  precision: bf16
