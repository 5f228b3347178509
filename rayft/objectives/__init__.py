"""What training minimizes. Each objective is one small file over `Outputs`."""

from rayft.objectives.base import Objective
from rayft.objectives.sft import Supervised

__all__ = ["Objective", "Supervised"]
