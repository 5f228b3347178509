"""Prints settings.md from `Config`. `make docs` runs it."""

from rayft.cli.arguments import describe_setting
from rayft.config import Config

# Each group begins at this setting.
GROUPS = {
    "model": "What is trained",
    "max_length": "Data",
    "global_batch_size": "Steps",
    "learning_rate": "Optimizer",
    "num_workers": "Hardware",
    "logging_steps": "Records",
}

print("# Settings\n")
print("Each is a flag, a recipe key and a field of `rayft.Config`, spelled with `_` or `-`. Flags beat the recipe.")
print("Booleans take `--x`, `--x true` or `--x false`. `make docs` writes this page from the code.")
for name in Config.model_fields:
    if name in GROUPS:
        print(f"\n## {GROUPS[name]}\n\n| Setting | Meaning |\n|---|---|")
    print(f"| `{name}` | {describe_setting(name).replace(' | ', ', ')} |")
