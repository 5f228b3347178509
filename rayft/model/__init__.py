"""The model on the fast path: loading, attention, loss and export."""

import os

# PEFT imports bitsandbytes if it is installed, which on some CPUs then fetches code from the hub. rayft has no use for
# that kernel, so the `kernels` library is told to look for it in a folder that has none.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.path.dirname(__file__)}")
