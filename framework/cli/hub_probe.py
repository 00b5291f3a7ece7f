"""Turns the Hugging Face libraries' offline mode on when the hub does not answer.

On a node with no network, the hub's client would retry each file for minutes before it turned to its cache.
"""

import os
import ssl
import sys
import urllib.error
import urllib.request

from framework.config import Config
from framework.data.read.raw_row import is_hub_id

_PATIENCE_SECONDS = 10


def go_offline_without_network(config: Config) -> bool:
    """Asks the hub once, if the run needs it. Gives whether that has turned HF_HUB_OFFLINE on."""
    if "HF_HUB_OFFLINE" in os.environ or not _names_the_hub(config) or _hub_answers():
        return False
    os.environ["HF_HUB_OFFLINE"] = "1"
    if (constants := sys.modules.get("huggingface_hub.constants")) is not None:  # it reads the variable on import
        vars(constants)["HF_HUB_OFFLINE"] = True
    return True


def _names_the_hub(config: Config) -> bool:
    """Whether any model or data set of the run is given as a hub id."""
    data = config.data
    sources = [
        *(data.path if isinstance(data.path, list) else [data.path]),
        *(data.eval_path.values() if isinstance(data.eval_path, dict) else [data.eval_path]),
    ]
    names = [config.model.path, config.reference.path, *config.teacher.paths.values(), data.chat_template]
    names += [getattr(source, "path", source) for source in sources]
    # Asking a plugin for its `model_options` would import it, and torch with it. So the convention `path` stands in.
    names += [options.get("path") for options in (config.generation.options, *config.reward.params.values())]
    return any(is_hub_id(name.partition("@")[0]) for name in names if isinstance(name, str))


def _hub_answers() -> bool:
    """Whether the hub can be reached. A refusal or a bad certificate counts: those are for the client to report."""
    try:
        request = urllib.request.Request(os.environ.get("HF_ENDPOINT", "https://huggingface.co"), method="HEAD")
        urllib.request.urlopen(request, timeout=_PATIENCE_SECONDS).close()
    except (urllib.error.HTTPError, ValueError):
        return True
    except OSError as error:
        return isinstance(getattr(error, "reason", None), ssl.SSLError)
    return True
