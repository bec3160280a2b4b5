"""The value of the argument `qcomm`, for a Trainer and for `qcomm run` alike."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from unicodedata import normalize

from .model import Config, to_config
from .names import OFF_WORDS, ON_WORDS


def as_text(setting: object) -> str | None:
    """A config in any form as a string, or None for each way to say `off`."""
    if isinstance(setting, Config):
        return setting.model_dump_json(exclude_unset=True)
    if isinstance(setting, Mapping):
        return json.dumps(to_config(setting).model_dump(exclude_unset=True))
    text = os.fspath(setting) if isinstance(setting, os.PathLike) else str(setting).strip()
    word = normalize("NFKC", text).lower()
    # PaddleNLP's parser hands JSON's null over as 'None'. In lower case that names a codec.
    if text in ("", "None") or word in OFF_WORDS:
        return None
    return Config().codec if word in ON_WORDS else text
