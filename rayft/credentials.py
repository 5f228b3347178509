"""The driver's credentials: sent to the processes that need them, and kept out of all that is printed or saved."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

_SECRET_VARIABLES = (
    "HF_TOKEN",
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
# Not secret, but the keys work only with the store that these name.
_STORE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_ENDPOINT")
_REDACTED_VARIABLES = (*_SECRET_VARIABLES, "RAY_AUTH_TOKEN")
# Hiding a shorter value would garble ordinary words, and no real key is that short.
_MIN_SECRET_LENGTH = 8

# What `Credentials.here` has found. `redact` needs it, because the token of `hf auth login` is in no variable.
_collected: dict[str, str] = {}


@dataclass(frozen=True)
class Credentials:
    """They travel as an object, since Ray shows a runtime environment in its logs, its dashboard and `ps`."""

    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def here(cls) -> Credentials:
        """The credentials of this process."""
        from huggingface_hub import get_token

        values = {name: os.environ.get(name) for name in _SECRET_VARIABLES + _STORE_VARIABLES}
        values["HF_TOKEN"] = get_token()
        variables = {name: value for name, value in values.items() if value}
        _collected.update(variables)
        return cls(variables=variables)

    def adopt(self) -> None:
        """Puts the credentials into this process's environment."""
        if "AWS_ACCESS_KEY_ID" in self.variables:
            os.environ.pop("AWS_SESSION_TOKEN", None)  # It would belong to the node's own key.
        os.environ.update(self.variables)


def redact(text: str) -> str:
    """Replaces each secret by the name of its variable."""
    for name in _REDACTED_VARIABLES:
        secret = os.environ.get(name) or _collected.get(name, "")
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, f"<{name}>")
    return text
