"""Warns about what the sample shows to be allowed, but probably not meant."""

from __future__ import annotations

from collections.abc import Iterator

from rayft.config import Config
from rayft.data.column_warnings import column_warnings
from rayft.data.examples import Example
from rayft.data.rows import RowKind
from rayft.data.sample import Sample
from rayft.data.tokenization import Encoder

# Between the summed weights of KTO's good and bad answers.
_MOST_IMBALANCE = 2


def sample_warnings(config: Config, encoder: Encoder, samples: list[Sample]) -> Iterator[str]:
    chat_rows = [row for sample in samples for row in sample.rows if row.kind == RowKind.CHAT]
    chats = [example for row in chat_rows for example in row.examples]
    if chats and encoder.template.end_of_turn is None:
        yield "The chat template ends an answer with no special token, so the model may not learn to stop."
    # Rows without an answer have no example, and `predict` gives them the system prompt too.
    if config.system and not chats and not any(sample.chats(encoder.rules) for sample in samples):
        yield "--system has no effect on raw text or on prepared data."
    elif config.system and config.raw_completions:
        yield "--system has no effect on the rows that raw_completions joins. Put it into their prompts."
    if any(sample.source.stamps for sample in samples) and (config.train_on_prompt or config.mask_history):
        yield "Prepared data keeps its labels. Give train_on_prompt and mask_history to `rayft prepare`."
    if config.objective == "kto":
        yield from _balance_warnings(config, samples)
    yield from _template_warnings(encoder, samples)
    yield from _special_token_warnings(encoder, chats, config.new_special_tokens)
    yield from column_warnings(encoder.rules, samples)


def _balance_warnings(config: Config, samples: list[Sample]) -> Iterator[str]:
    examples = [example for sample in samples for example in sample.examples]
    good = sum(example.is_good for example in examples)
    bad = len(examples) - good
    if examples and not (good and bad):
        yield f"All sampled answers are {'good' if good else 'bad'}. kto needs both kinds to learn a preference."
        return
    weights = (good * config.desirable_weight, bad * config.undesirable_weight)
    if max(weights) > _MOST_IMBALANCE * min(weights):
        cure = f"--desirable_weight {bad / good:.3g}" if good < bad else f"--undesirable_weight {good / bad:.3g}"
        yield f"The sample has {good:,} good and {bad:,} bad answers. They would weigh the same with only {cure}."


def _template_warnings(encoder: Encoder, samples: list[Sample]) -> Iterator[str]:
    """For what the rows or the settings give and the template ignores, and for thinking that nobody asked for."""
    template = encoder.template
    chats = [chat for sample in samples for chat in sample.chats(encoder.rules)]
    if any(chat.tools for chat in chats) and not template.shows_tools:
        yield (
            "Some rows have tools, which the chat template never shows to the model. "
            "Describe them in the system prompt, or use --chat_template with one that shows them."
        )
    if chats and template.lacks_generation_prompt:
        yield (
            "The chat template ignores add_generation_prompt, and the header of an answer is not learned. "
            "Add that header to the prompt at inference, or use --chat_template with one that writes it."
        )
    names = [*encoder.rules.template_kwargs, *(name for chat in chats for name in chat.template_kwargs)]
    for name in dict.fromkeys(names):
        if not template.reads(name):
            yield f"The chat template does not read {name}, so that has no effect. Check its spelling, or remove it."
    if template.reads("reasoning_effort") and any(template.reasons_without_effort(chat) for chat in chats):
        yield (
            "Some rows have reasoning, and their prompt says that reasoning_effort is none. "
            """Give --chat_template_kwargs '{"reasoning_effort": "high"}', or the same in those rows."""
        )
    if any(template.turns_thinking_on(chat) for chat in chats):
        yield (
            "The chat template leaves room for reasoning only with enable_thinking, so the rows that have reasoning "
            "get it. Use it at inference too. --enable_thinking gives it to all rows."
        )


def _special_token_warnings(encoder: Encoder, chats: list[Example], added_on_purpose: list[str]) -> Iterator[str]:
    """For special tokens that are learned although the template does not write them."""
    template_text = "".join(encoder.tokenizer_spec.templates.values()) + "".join(encoder.template.endings.stops)
    # rayft itself ends a raw completion with these.
    own_ends = encoder.tokenizer_spec.end_ids if encoder.rules.raw_completions else ()
    label_ids = set()
    for example in chats:
        for sequence in example.sequences:
            label_ids.update(sequence.input_ids[sequence.loss_mask != 0].tolist())
    for token_id, added in encoder.tokenizer.get_added_tokens_decoder().items():
        token = added.content
        is_in_answers = token_id in label_ids and token_id not in own_ends
        if is_in_answers and added.special and token not in template_text and token not in added_on_purpose:
            yield f"Some answers hold the special token {token}, which is learned. Remove it if that is not meant."
