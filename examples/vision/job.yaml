# Run examples/vision/make.py first. Its model is random, so the tower and the merger are trained too.
model_name_or_path: saves/colours/base
stage: sft
do_train: true
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

dataset: saves/colours/rows.jsonl
template: qwen3_vl_nothink
image_max_pixels: 7056
val_size: 16

per_device_train_batch_size: 8
gradient_accumulation_steps: 1
learning_rate: 2.0e-3
num_train_epochs: 10

output_dir: saves/colours/tuned
overwrite_output_dir: true
eval_strategy: epoch
save_strategy: "no"
logging_steps: 9
