"""The validation rows on which an evaluation measures its metrics. The workers answer them, and the driver scores."""

from __future__ import annotations

from typing import Any

from rayft.config import Config
from rayft.config.metrics import BUILT_IN, metric_name
from rayft.data.images.files import thumbnail_of
from rayft.data.startup import Data
from rayft.data.windows import Corpus
from rayft.errors import InputError
from rayft.generate.answers import make_prompter, reply_to, request_for
from rayft.generate.method import context_of, plan_generation
from rayft.generate.requests import Completion
from rayft.generate.scoring import Scorer, Scores, describe_unused
from rayft.plan.fitting import USABLE
from rayft.trainer.job import Generation, Job

_SAMPLES = 8
_SAMPLE_IMAGES = 4
_SAMPLE_CHARACTERS = 1000


class MetricRows:
    def __init__(self, config: Config, data: Data, corpus: Corpus, default_count: int) -> None:
        self._config = config
        self._data = data
        self._context = context_of(data.model_config)
        max_length = min(data.rules.max_length, self._context - 1) if self._context else data.rules.max_length
        self._prompter = make_prompter(config, data, max_length, needs_answer=True)
        sample = self._prompter.sample(corpus, config.metric_rows or default_count)
        self.prompts = sample.prompts
        self.too_long = sample.too_long
        # Of each prompt, in the last evaluation.
        self.scores: list[Scores] = []
        self._check()

    def _check(self) -> None:
        if not self.prompts:
            problem = "metrics need validation rows with a prompt and an answer, and there are none."
            raise InputError(" ".join([problem, *self._warnings()]))
        Scorer(self._config.metrics)  # It imports the user's functions.
        scorer = Scorer([metric for metric in self._config.metrics if metric in BUILT_IN])
        for prompt in self.prompts:
            assert prompt.reference
            scorer.add(prompt, prompt.reference)
            if all(scorer.counts.values()):
                return
        name = next(name for name, count in scorer.counts.items() if not count)
        raise InputError(f"{describe_unused(name)} Leave it out, or see --answer_turn and --metric_rows.")

    def _warnings(self) -> list[str]:
        if not self.too_long:
            return []
        limit = f"{self._prompter.max_length:,} tokens"
        return [f"The metrics leave out {self.too_long:,} rows whose prompts exceed {limit}. See --max_length."]

    def generation_for(self, job: Job) -> tuple[Generation, list[str]]:
        """Also returns warnings."""
        config = self._config
        requests = [
            request_for(prompt, number, config.max_new_tokens, self._context)
            for number, prompt in enumerate(self.prompts)
        ]
        memory = job.plan.memory_bytes
        options, warnings = plan_generation(
            config.replace(torch_dtype=job.plan.torch_dtype),
            self._data,
            job.outline,
            job.accelerator,
            # No activations are kept meanwhile.
            free_bytes=USABLE * job.plan.device_memory_bytes - memory["total"] + memory["activations"],
            longest=max(len(request.input_ids) + request.max_new_tokens for request in requests),
        )
        return Generation(requests=requests, options=options), [*self._warnings(), *warnings]

    def score(self, completions: list[Completion]) -> dict[str, Any]:
        """The keys that metrics add to an evaluation's line."""
        scorer = Scorer(self._config.metrics)
        self.scores = []
        samples: list[dict[str, Any]] = []
        for prompt, completion in zip(self.prompts, completions, strict=True):
            reply = reply_to(prompt, completion, self._prompter)
            self.scores.append(scorer.add(prompt, reply))
            assert prompt.reference
            sample: dict[str, Any] = {
                "question": _shortened(prompt.question),
                "reference": _shortened(prompt.reference.text),
                "prediction": _shortened(reply.text),
            }
            if prompt.images and len(samples) < _SAMPLES:
                sample["thumbnails"] = [thumbnail_of(file) for file in prompt.images.files[-_SAMPLE_IMAGES:]]
            samples.append(sample)
        means = scorer.means()
        return {
            **{f"eval_{name}": means[name] for name in map(metric_name, self._config.metrics)},
            "eval_answers": len(completions),
            "eval_too_long_to_answer": self.too_long,
            "eval_cut_off": sum(completion.finish_reason == "length" for completion in completions),
            "eval_samples": samples[:_SAMPLES],
        }


def _shortened(text: str) -> str:
    half = _SAMPLE_CHARACTERS // 2
    return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
