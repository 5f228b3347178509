"""Every template of the trl package under the oracle, and the oracle's own power to fail."""

import pytest
from support import templates
from support.cases import slow
from support.template_oracle import Oracle, Wrong
from support.template_sweep import ROWS, is_right, judge_template

QUICK = ("glm4_7", "gemma4_v7", "smolvlm")
NAMES = sorted(file.stem for file in templates.FOLDER.glob("*.jinja"))


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in NAMES])
def test_each_turn_follows_the_prompt_of_inference_and_ends_where_inference_stops(name):
    outcomes = judge_template(templates.source(name))
    assert is_right(outcomes), outcomes


PROMPT = "<|im_start|>user\nWhen is high water?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "learned", "complaint"),
    [
        (PROMPT + "\n", "At six.<|im_end|>", "another prompt"),
        (PROMPT, "At six.", "would not stop"),
        (PROMPT, "At six.<|im_end|>\n", "would not stop"),
        (PROMPT, "t six.<|im_end|>", "0 times"),
        (PROMPT, "<think>At six.<|im_end|>", "think block is broken"),
        (PROMPT, " At six.<|im_end|>", "the template writes"),
    ],
)
def test_the_oracle_notices_a_wrong_example(prompt, learned, complaint):
    oracle = Oracle(templates.source("lfm2"))

    def judge(prompt, learned):
        prompt_ids = oracle.tokenizer.encode("<s>" + prompt)
        label_ids = oracle.tokenizer.encode(learned)
        loss_mask = [False] * len(prompt_ids) + [True] * len(label_ids)
        oracle.judge(ROWS["plain"], [(prompt_ids + label_ids, loss_mask)], kwargs={})

    judge(PROMPT, "At six.<|im_end|>")
    with pytest.raises(Wrong, match=complaint):
        judge(prompt, learned)
