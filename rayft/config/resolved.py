"""The settings once the data and the plan have made every choice."""

from __future__ import annotations

from typing import Literal

from pydantic import model_validator

from rayft.config.kinds import Strategy
from rayft.config.validation import Config


class ResolvedConfig(Config):
    """What the workers see. `plan.choice.resolve` makes it, once.

    It adds no setting. It only takes `None` out of the types of those that are optional in `Config`.
    """

    # Chosen at launch, unless the user gave them.
    max_length: int
    global_batch_size: int
    micro_batch_tokens: int
    learning_rate: float
    num_workers: int | str
    strategy: Strategy
    offload: bool
    torch_dtype: Literal["float32", "bfloat16", "float16"]
    gradient_checkpointing: bool
    compile: bool
    sequence_parallel_size: int

    # Here 0 and "" mean that the setting is not in use.
    model_revision: str = ""
    adapter: str = ""
    beta: float = 0.0
    ref_model: str = ""
    teacher_model: str = ""
    image_folder: str = ""
    max_pixels: int = 0
    use_images: bool = False
    eos_token: str = ""
    max_samples: int = 0
    run_name: str = ""
    hub_model_id: str = ""
    quant_bits: int = 0
    system: str = ""
    chat_template: str = ""
    # False may also mean that it was not given. `template_kwargs` tells the two apart.
    enable_thinking: bool = False
    dataset_num_proc: int = 0
    per_device_train_batch_size: int = 0
    gradient_accumulation_steps: int = 0
    max_steps: int = 0
    accelerator: str = ""
    fsdp_shard_size: int = 0
    address: str = ""
    spot_notice_url: str = ""
    logging_steps: int = 0
    eval_steps: int = 0
    save_steps: int = 0
    save_total_limit: int = 0
    resume_from_checkpoint: str = ""
    early_stopping_patience: int = 0
    generation_batch_size: int = 0
    metric_rows: int = 0
    # False may also mean that it was not given. `prefers_higher` tells the two apart.
    greater_is_better: bool = False

    @model_validator(mode="after")
    def _has_no_none(self) -> ResolvedConfig:
        for name, value in self:
            if value is None:
                raise TypeError(f"{name} is None. Give it a type without None in ResolvedConfig.")
        return self

    def as_config(self) -> Config:
        """The form that is stored and shown, in which a setting that is not in use is `None`."""
        return Config(**self.model_dump(exclude_unset=True))
