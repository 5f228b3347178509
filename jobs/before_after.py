"""Shows a model's answer without and with an adapter. It uses plain transformers and PEFT, not rayft.

Usage: python jobs/before_after.py ADAPTER_DIR QUESTION
"""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig, logging

folder, question = sys.argv[1:]
logging.set_verbosity_error()
logging.disable_progress_bar()
model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(folder)
stop_ids = GenerationConfig.from_pretrained(folder).eos_token_id
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer() -> str:
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=False, eos_token_id=stop_ids)
    return " ".join(tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True).split())


print(f"\nQuestion: {question}")
with model.disable_adapter():
    print(f"Before:   {answer()}")
print(f"After:    {answer()}")
