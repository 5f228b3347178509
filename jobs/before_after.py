"""Shows a model's answer without and with an adapter. It uses plain transformers and PEFT, not rayft.

Usage: python jobs/before_after.py ADAPTER_DIR QUESTION
"""

# ruff: noqa: E402
import sys

# PEFT imports bitsandbytes if it is installed. On some CPUs, that import looks for a kernel on the hub and prints a
# warning. Nothing here is quantized, so Python is told that the package is absent.
sys.modules["bitsandbytes"] = None

import huggingface_hub
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

adapter_dir, question = sys.argv[1:]
# Without a token, the hub warns that downloads may be slower.
huggingface_hub.logging.set_verbosity_error()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

model = AutoPeftModelForCausalLM.from_pretrained(adapter_dir, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(adapter_dir)
stop_ids = GenerationConfig.from_pretrained(adapter_dir).eos_token_id
messages = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def answer() -> str:
    """The model's answer, on one line."""
    output_ids = model.generate(**prompt, max_new_tokens=40, do_sample=False, eos_token_id=stop_ids)
    prompt_length = prompt.input_ids.shape[1]
    text = tokenizer.decode(output_ids[0, prompt_length:], skip_special_tokens=True)
    return " ".join(text.split())


print(f"\nQuestion: {question}")
with model.disable_adapter():
    print(f"Before:   {answer()}")
print(f"After:    {answer()}")
