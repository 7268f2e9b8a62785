# The folder has the shapes of Qwen3.5-9B and no weights, which serves `plan`. To train, name a model.
model_name_or_path: examples/qwen3_5
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all
quantization_bit: 4

dataset: examples/demo/parrot.jsonl
template: qwen3_5_nothink
cutoff_len: 4096

per_device_train_batch_size: 4
learning_rate: 2.0e-4
num_train_epochs: 3
bf16: true

output_dir: saves/qwen3_5
overwrite_output_dir: true
logging_steps: 1
