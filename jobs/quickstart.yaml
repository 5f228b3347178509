# Teaches a small model to turn a reminder into JSON, in about three minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: jobs/quickstart.jsonl  # 48 model-written rows
split_dataset_ratio: 0.125
output_dir: output/quickstart

global_batch_size: 6
num_train_epochs: 3
learning_rate: 1e-3
eval_on_start: true
