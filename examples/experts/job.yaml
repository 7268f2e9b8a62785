# LoRA on the experts and the router of the model that upcycle.py makes, with the router's auxiliary loss.
model_name_or_path: saves/upcycled
stage: sft
do_train: true
finetuning_type: lora
lora_target: all,experts.gate_up_proj,experts.down_proj,gate
moe_aux_loss_coef: 0.01

dataset: examples/demo/parrot.jsonl

per_device_train_batch_size: 8
gradient_accumulation_steps: 1
learning_rate: 1.0e-3
num_train_epochs: 2

output_dir: saves/experts
overwrite_output_dir: true
logging_steps: 1
