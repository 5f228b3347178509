"""Usage: plain_loss.py RESULT ROWS. Prints the mean loss of the answers, with only transformers and PEFT."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import peft
import torch
import transformers

assert find_spec("rayft") is None, "This environment must not have rayft."
assert transformers.__version__.startswith("4."), "This environment must have transformers 4."

result = Path(sys.argv[1])
is_adapter = (result / "adapter_config.json").exists()
loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
model = loader.from_pretrained(str(result), dtype=torch.float32).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(result)

loss_sum = 0.0
label_tokens = 0
for line in Path(sys.argv[2]).read_text().splitlines():
    row = json.loads(line)
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    chat = tokenizer.apply_chat_template(messages)
    # The answer ends with the token at which generation stops.
    end = chat.index(tokenizer.eos_token_id, len(prompt)) + 1
    input_ids = torch.tensor(chat[:end])
    with torch.no_grad():
        logits = model(input_ids=input_ids[None]).logits[0]
    labels = input_ids[len(prompt) :]
    loss_sum += torch.nn.functional.cross_entropy(logits[len(prompt) - 1 : -1], labels, reduction="sum").item()
    label_tokens += len(labels)

versions = f"transformers {transformers.__version__}, peft {peft.__version__}"
print(json.dumps({"loss": loss_sum / label_tokens, "label_tokens": label_tokens, "versions": versions}))
