# Teaches short answers. Paths are relative to the root of the checkout.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: dpo
do_train: true
finetuning_type: lora
pref_loss: sigmoid
pref_beta: 0.1

dataset: examples/preferences/pairs.jsonl
val_size: 4
cutoff_len: 256

per_device_train_batch_size: 4
learning_rate: 2.0e-4
num_train_epochs: 2

output_dir: saves/preferences
overwrite_output_dir: true
logging_steps: 1
eval_strategy: epoch
save_strategy: "no"
