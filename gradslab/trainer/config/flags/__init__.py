"""The commands' flags: one declaration each. Nothing here imports torch, so a mistake is reported at once."""

from gradslab.trainer.config.flags.parser import parse, parse_command
from gradslab.trainer.config.flags.settings import Flags

__all__ = ["Flags", "parse", "parse_command"]
