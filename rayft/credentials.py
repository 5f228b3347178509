"""The driver's keys: handed to the processes that need them, and kept out of all that is printed or saved."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

_SECRETS = (
    *("HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
_BESIDE_THEM = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
# Hiding a shorter value would garble ordinary words, and no real key is that short.
_SHORTEST = 8
# The token of `hf auth login` is in no variable.
_FOUND: dict[str, str] = {}


@dataclass(frozen=True)
class Credentials:
    """They travel as an object, since Ray shows a runtime environment in its logs, its dashboard and `ps`."""

    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def here(cls) -> Credentials:
        from huggingface_hub import get_token

        found = {name: os.environ.get(name) for name in (*_SECRETS, *_BESIDE_THEM)} | {"HF_TOKEN": get_token()}
        _FOUND.update(variables := {name: value for name, value in found.items() if value})
        return cls(variables)

    def adopt(self) -> None:
        if "AWS_ACCESS_KEY_ID" in self.variables:
            os.environ.pop("AWS_SESSION_TOKEN", None)  # It would belong to the node's own key.
        os.environ.update(self.variables)


def redact(text: str) -> str:
    for name in (*_SECRETS, "RAY_AUTH_TOKEN"):
        if len(value := os.environ.get(name) or _FOUND.get(name, "")) >= _SHORTEST:
            text = text.replace(value, f"<{name}>")
    return text
