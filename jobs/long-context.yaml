# Examples of up to 120,000 tokens. Nothing is padded to that length, so short rows cost what they are.
# That is beyond this model's context of 32,768 tokens, and the run says so.
model: Qwen/Qwen2.5-3B-Instruct
dataset: data.jsonl
output_dir: output/long-context

max_length: 120000
accelerator: L4
num_workers: 8
sequence_parallel_size: 4  # Four workers split each micro-batch. Left out, the planner picks the least that fits.
global_batch_size: 16
