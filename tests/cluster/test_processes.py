"""What Ray's helper processes import."""

import os
import sys

import pytest
from support import clusters


@pytest.mark.parametrize(("module", "spared"), [("controller", "torch"), ("control", "numpy"), ("head_start", "torch")])
def test_the_helper_processes_import_little(module, spared):
    code = f"import sys, rayft.cluster.{module}; print({spared!r} in sys.modules)"
    done = clusters.run([sys.executable, "-c", code], os.environ)
    assert done.stdout == "False\n", done.stderr
