"""On some CPUs, importing bitsandbytes asks the hub for a kernel."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

ASK_FOR_KERNELS = """
import os
from contextlib import suppress
from urllib.request import urlopen

import rayft.model
from kernels import get_kernel

with suppress(Exception):
    get_kernel("kernels-community/quantization-bitsandbytes", version=1)
with suppress(OSError):
    urlopen(os.environ["HF_ENDPOINT"] + "/between")
with suppress(Exception):
    get_kernel("kernels-community/another-kernel", version=1)
"""


@pytest.mark.parametrize("users_own", [{}, {"LOCAL_KERNELS": "someone/attention=/nowhere"}], ids=["unset", "set"])
def test_the_hub_is_not_asked_for_the_kernel_of_bitsandbytes(tmp_path, users_own):
    paths = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET
        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment.pop("LOCAL_KERNELS", None)
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-c", ASK_FOR_KERNELS], env=environment | users_own, check=True)
        hub.shutdown()
    assert paths[0] == "/between"
    assert paths[1:], "any other kernel is asked for at this server"
