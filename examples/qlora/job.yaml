# Paths are relative to the root of the checkout.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
quantization_bit: 4

dataset: examples/demo/parrot.jsonl
cutoff_len: 256

per_device_train_batch_size: 4
learning_rate: 2.0e-3
num_train_epochs: 3

output_dir: saves/qlora
overwrite_output_dir: true
logging_steps: 1
save_strategy: "no"
