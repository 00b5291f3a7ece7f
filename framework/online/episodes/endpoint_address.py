"""An episode's key and URL. The URL holds the key, so a harness needs nothing else."""

import re
import secrets

HOST = "127.0.0.1"
KEY_PREFIX = "sk-longrein-"
_ADDRESS = re.compile(rf"(?:(?:http://{re.escape(HOST)}:\d+)?/)?{KEY_PREFIX}[0-9a-f]+")


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(16)


def base_url(port: int, key: str) -> str:
    return f"http://{HOST}:{port}/{key}/v1"


def without_address(text: str) -> str:
    """`text` without any episode's URL or key, which an HTTP client's exception may quote."""
    return _ADDRESS.sub("<endpoint>", text)
