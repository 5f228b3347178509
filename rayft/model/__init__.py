"""The model on the fast path: loading, attention, loss and export."""

import os

# PEFT imports bitsandbytes if it is installed, which on some CPUs then fetches code from the hub. rayft has no use for
# that kernel, so the `kernels` library is told to look for it in a folder that has none.
_KERNEL = "kernels-community/quantization-bitsandbytes"
_overrides = os.environ.get("LOCAL_KERNELS", "")
if f"{_KERNEL}=" not in _overrides:
    os.environ["LOCAL_KERNELS"] = f"{_KERNEL}={os.path.dirname(__file__)}:{_overrides}".removesuffix(":")
