# Trains every weight of a 7B model on eight A100s.
model: Qwen/Qwen2.5-7B-Instruct
dataset: data.jsonl
split_dataset_ratio: 0.01
output_dir: output/full

train_type: full
accelerator: A100-80G
num_workers: 8
max_length: 4096
global_batch_size: 128
save_total_limit: 2  # With its optimizer state, each checkpoint has 12 bytes per parameter.
