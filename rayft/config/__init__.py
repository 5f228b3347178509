"""The settings of a run: as the user gave them (`Config`), and with every choice made (`ResolvedConfig`)."""

from rayft.config.resolved import ResolvedConfig
from rayft.config.settings import PER_DEVICE
from rayft.config.validation import Config

__all__ = ["PER_DEVICE", "Config", "ResolvedConfig"]
