# LoRA on a 3B model with four 11 GB cards. The planner picks fp16 and ZeRO-1, since the weights fit each card.
model: Qwen/Qwen2.5-3B-Instruct
dataset: data.jsonl
split_dataset_ratio: 0.01
output_dir: output/small-gpu-lora

accelerator: RTX-2080-Ti
num_workers: 4
max_length: 4096
global_batch_size: 128
