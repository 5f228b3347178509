# A small vision-language model learns to answer questions about images. It runs on a laptop.
# A row: {"messages": [{"role": "user", "content": "<image>What is this?"}, ...], "images": ["images/0.png"]}
model: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: data/chats.jsonl
output_dir: output/images
# One tile of 512 x 512 pixels for each image, in place of up to 17. Leave it out for small print.
processor_kwargs: {do_image_splitting: false}
split_dataset_ratio: 0.05
metrics: [exact_match]
max_new_tokens: 16
global_batch_size: 16
learning_rate: 5.0e-4
