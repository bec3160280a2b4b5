"""The settings, their parsing, the rules and the codecs' names. It imports no Paddle."""

from .argument import as_text
from .model import Config, ConfigLike, DiLoCo, Rule, names_file, to_config

__all__ = ["Config", "ConfigLike", "DiLoCo", "Rule", "as_text", "names_file", "to_config"]
