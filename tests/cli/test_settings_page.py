"""docs/settings.md follows the code."""

import subprocess
import sys
from pathlib import Path


def test_the_settings_page_is_current():
    docs = Path(__file__).parents[2] / "docs"
    made = subprocess.run([sys.executable, docs / "make_settings.py"], capture_output=True, text=True, check=True)
    assert (docs / "settings.md").read_text() == made.stdout, "run: make docs"
