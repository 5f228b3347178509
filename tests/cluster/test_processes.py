"""What Ray's processes import."""

import json
import os
import sys
from pathlib import Path

import pytest
from ray._private.workers import setup_worker as rays_setup_worker
from support import clusters

from rayft.cluster import setup_worker


def test_only_plain_variables_are_set_without_rays_own_script():
    def launched(**context):
        given = json.dumps({"command_prefix": [], "env_vars": {"A": "b c"}, "py_executable": sys.executable} | context)
        return setup_worker.launch(["work.py", f"--serialized-runtime-env-context={given}", "--language=PYTHON", "--x"])

    assert launched() == ([sys.executable, "work.py", "--x"], {"A": "b c"})
    for more in ({"command_prefix": ["cd", "x", "&&"]}, {"env_vars": {"A": "${B}"}}, {"py_executable": "other"}):
        (_, script, *words), variables = launched(**more)
        assert Path(script).samefile(rays_setup_worker.__file__) and len(words) == 4 and not variables


@pytest.mark.parametrize(("module", "spared"), [("controller", "torch"), ("mailbox", "numpy")])
def test_the_helper_processes_import_little(module, spared):
    code = f"import sys, rayft.launch.{module}; sys.exit({spared!r} in sys.modules)"
    assert clusters.run([sys.executable, "-c", code], os.environ).returncode == 0
