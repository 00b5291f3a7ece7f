"""Settings as they appear in what is made to be shared: a model's card, a report and a tracker.

Any text that a plugin is given may be a key, whatever its name, so it is shown by its name alone. Numbers, switches,
names of code and the choices of a built-in algorithm are shown.
"""

import re
from collections.abc import Mapping
from typing import Any

from framework.config import Config, dotted
from framework.config.naming import file_defaults
from framework.system.redaction import NOT_SHOWN, map_texts, redacted, texts_where, without

Settings = Mapping[str, Mapping[str, Any]]

_CODE = re.compile(r"[\w./~-]+\.py:\w+")
_NO_TEXT = re.compile(r"(?:[][,]|-?[\d.]{1,20}(?:e[-+]?\d+)?|true|false|null){,99}")


def shared_settings(settings: Settings) -> dict[str, dict[str, Any]]:
    """A copy of a config's values, less every text that a plugin is given and whatever looks like a secret."""
    defaults = file_defaults(dotted(settings))
    shown = map_texts(settings, lambda text, keys: NOT_SHOWN if _is_private(text, keys, defaults) else text)
    return dict(redacted(shown))


def shared_message(message: str, settings: Settings) -> str:
    """A message less the texts that `shared_settings` leaves out, which a plugin's error may quote."""
    defaults = file_defaults(dotted(settings))
    return without(message, texts_where(settings, lambda text, keys: _is_private(text, keys, defaults)), NOT_SHOWN)


def shared_override(override: str, settings: Settings) -> str:
    """A word of the command line that gave these settings, less its value if that holds a plugin's text."""
    key, _, value = override.partition("=")
    keys = tuple(key.lstrip("+~").split("."))
    if len(keys) > 1 and not _NO_TEXT.fullmatch(value) and _is_private(value, keys, file_defaults(dotted(settings))):
        return f"{key}={NOT_SHOWN}"
    return str(redacted(override))


def _is_private(text: str, keys: tuple[str, ...], defaults: Mapping[str, Any]) -> bool:
    key = ".".join(keys[:2])
    if not text or _CODE.fullmatch(text) or defaults.get(key) == text:
        return False
    if keys[1] == "params" or key == "launcher.setup":
        return True
    return Config.is_plugin_option(key) and not (keys[0] == "algo" and key in defaults)
