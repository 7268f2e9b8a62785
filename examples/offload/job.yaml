# Paths are relative to the root of the checkout. The limits are on the command line: see ../README.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: full

dataset: examples/demo/parrot.jsonl
cutoff_len: 256

per_device_train_batch_size: 8
learning_rate: 2.0e-4
num_train_epochs: 1

output_dir: saves/offload
overwrite_output_dir: true
logging_steps: 1
save_strategy: "no"
