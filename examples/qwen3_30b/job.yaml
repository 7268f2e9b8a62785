# For `plan` only: the folder has the shapes of Qwen3-30B-A3B, and no weights.
model_name_or_path: examples/qwen3_30b
stage: sft
do_train: true
finetuning_type: full
deepspeed: zero3

cutoff_len: 4096
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
bf16: true
