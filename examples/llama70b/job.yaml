# For `plan` only: the folder has the shapes of Llama 3 70B, and no weights. Paths are relative to the checkout.
model_name_or_path: examples/llama70b
stage: sft
do_train: true
finetuning_type: full
deepspeed: examples/llama70b/zero3.json

cutoff_len: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
bf16: true
