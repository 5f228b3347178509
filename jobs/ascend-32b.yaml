# LoRA on a 32B model with eight Ascend 910B. The planner picks FSDP, and the weights are sharded as they load.
model: Qwen/Qwen3-32B
dataset: data.jsonl
output_dir: output/ascend-32b  # With several hosts, this and the data must be on storage that all share.

accelerator: Ascend-910B
num_workers: 8
max_length: 1200
packing: true  # A step is 160 x 1,200 tokens.
global_batch_size: 160
num_train_epochs: 2
