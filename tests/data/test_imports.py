"""What a tokenizer actor imports."""

import subprocess
import sys


def test_tokenizer_actors_import_no_torch():
    code = "import sys, rayft.data.loader; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
