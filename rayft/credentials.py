"""The driver's credentials: lent to the nodes that lack their own, and kept out of all that is printed or saved."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_AWS_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
# With any of these, a node has been given credentials for AWS.
_AWS_OWN = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE")
_AZURE_KEYS = (
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
)
# These say what a location means, or how the run behaves, so they are the same on all nodes.
_SHARED = (
    *_AWS_ENDPOINTS,
    *_AWS_REGIONS,
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCOUNT",
    "HF_ENDPOINT",
    "HF_TOKEN",
    "RAYFT_STORAGE_WAIT_MINUTES",
)
_REDACTED_VARIABLES = (
    *_AWS_KEYS,
    *_AZURE_KEYS,
    "AZURE_CLIENT_SECRET",
    "HF_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "RAY_AUTH_TOKEN",
    "WANDB_API_KEY",
)
# These may have a password before the host, and libraries quote them in their errors.
_ADDRESS_VARIABLES = (
    *_AWS_ENDPOINTS,
    "HF_ENDPOINT",
    "MLFLOW_TRACKING_URI",
    "WANDB_BASE_URL",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "http_proxy",
    "https_proxy",
)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/:]*:(?P<password>[^/]+)@")
# Azure's errors quote the address of the request.
_SIGNATURE = re.compile(r"(?<=[?&]sig=)[\w%+/=]+")
URI_WITH_CREDENTIALS = "A URI holds credentials. Remove them, and put them in the environment instead."
# Hiding a shorter value would garble ordinary words, and no real key is that short.
_MIN_SECRET_LENGTH = 8

# The driver's variables. `redact` needs them, because not all are in this process's environment.
_of_driver: dict[str, str] = {}
# The driver's keys for AWS, while this node uses its own.
_spare_aws_keys: dict[str, str] = {}


@dataclass(frozen=True)
class Credentials:
    """They travel as an object, since Ray shows a runtime environment in its logs, its dashboard and `ps`."""

    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def here(cls) -> Credentials:
        """The credentials of this process."""
        from huggingface_hub import get_token

        values = {name: os.environ.get(name) for name in (*_SHARED, *_AWS_KEYS, *_AZURE_KEYS)}
        values["HF_TOKEN"] = get_token()
        variables = {name: value for name, value in values.items() if value}
        _of_driver.update(variables)
        return cls(variables=variables)

    def adopt(self) -> None:
        """On another node. Its own credentials for a store come first: a role is renewed, and a copied token is not."""
        _of_driver.update(self.variables)
        os.environ.update(self._among(_SHARED))
        if not _has_any(_AZURE_KEYS):
            os.environ.update(self._among(_AZURE_KEYS))
        _spare_aws_keys.clear()
        _spare_aws_keys.update(self._among(_AWS_KEYS))
        # A role of AWS means nothing to another maker's store.
        if self._among(_AWS_ENDPOINTS) and not _has_any(_AWS_OWN):
            borrow_aws_keys()

    def _among(self, names: tuple[str, ...]) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name in names}


def borrow_aws_keys() -> None:
    """Puts the driver's keys in the place of this node's own, if the driver has any."""
    if _spare_aws_keys:
        if "AWS_SESSION_TOKEN" not in _spare_aws_keys:
            os.environ.pop("AWS_SESSION_TOKEN", None)  # It would belong to the node's own key.
        os.environ.update(_spare_aws_keys)


def aws_environment() -> tuple[str, ...]:
    """The values of the variables that decide whom a request to S3 comes from, and where it goes."""
    return tuple(os.environ.get(name, "") for name in (*_AWS_KEYS, *_AWS_ENDPOINTS))


def _has_any(names: tuple[str, ...]) -> bool:
    return any(os.environ.get(name) for name in names)


def holds_credentials(location: str) -> bool:
    """Locations are printed and saved, so they must not."""
    return bool(re.match(r"\w+://([^/?]*:.*@|.*[?&](sig|client_secret)=)", location))


def redact(text: str) -> str:
    """Replaces each secret by the name of its variable."""
    for name in _REDACTED_VARIABLES:
        for secret in (os.environ.get(name, ""), _of_driver.get(name, "")):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, f"<{name}>")
    for name in _ADDRESS_VARIABLES:
        match = _PASSWORD_IN_ADDRESS.search(os.environ.get(name, ""))
        if match:
            text = text.replace(f":{match['password']}@", f":<password in {name}>@")
    return _SIGNATURE.sub("<signature>", text)
