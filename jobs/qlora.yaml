# A 7B model on one 16 GB card, with its frozen weights in four bits. Needs rayft's qlora extra.
model: Qwen/Qwen2.5-7B-Instruct
dataset: data.jsonl
output_dir: output/qlora

quant_bits: 4
lora_rank: 16
accelerator: T4
num_workers: 1
max_length: 2048
