# Paths are relative to the root of the checkout.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: full
deepspeed: examples/demo/zero3.json

dataset_dir: examples/demo
dataset: parrot
template: chatml
cutoff_len: 256

per_device_train_batch_size: 4
learning_rate: 2.0e-4
lr_scheduler_type: cosine
max_steps: 12

output_dir: saves/demo
overwrite_output_dir: true
logging_steps: 1
save_strategy: "no"
