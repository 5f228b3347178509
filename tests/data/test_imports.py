"""What the processes that handle data import."""

import subprocess
import sys


def is_imported(library, by):
    code = f"import sys, {by}; print({library!r} in sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True) != "False\n"


def test_the_coordinator_and_the_tokenizer_actors_import_no_torch():
    assert not is_imported("torch", by="rayft.data.loader, rayft.data.pool")


def test_inspect_imports_no_ray_before_it_knows_that_the_data_is_large():
    assert not is_imported("ray", by="rayft.cli.inspect")
