"""What training minimizes. Each objective is one small file over `Outputs`."""

from rayft.config import Config
from rayft.objectives.base import Objective
from rayft.objectives.sft import Supervised

__all__ = ["Objective", "Supervised", "objective_for"]


def objective_for(config: Config) -> Objective:
    """The one place where training and evaluation get their objective. No setting selects another one yet."""
    return Supervised(config.router_aux_loss_coef)
