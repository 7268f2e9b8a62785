# For `plan` only: the folder has the shapes of Llama 3.1 8B with a context of 1,048,576 tokens, and no weights.
model_name_or_path: examples/long_rows
stage: sft
do_train: true
finetuning_type: full

cutoff_len: 600000
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
bf16: true
