"""Turns a recipe and flags into a `Config`. They may be rayft's, LLaMA-Factory's, Axolotl's, TRL's or ms-swift's.

files.py         reads YAML and JSON
recognition.py   tells the tool from the keys
translation.py   applies that tool's table, and then its defaults
rules.py         what a table is made of
own.py, llamafactory.py, axolotl.py, trl.py, swift.py   the tables; trainer.py has the part that they share
*_objectives.py  each tool's keys for preferences and distillation; objectives.py has the part that they share
*_images.py      each tool's keys for images; images.py has the part that they share, and first_rows.py looks for images
"""

from rayft.recipes.recognition import TOOLS
from rayft.recipes.translation import Translation, as_recipe, translate

__all__ = ["TOOLS", "Translation", "as_recipe", "translate"]
