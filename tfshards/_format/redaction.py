"""A manifest's facts without the secrets that versions 0.1.0 and 0.2.0 stored in them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from tfshards._base.words import without_secrets

_USERS_TEXT = ("schema", "class_names", "template_vars")


def with_hidden_args(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces a plug-in's arguments, which may hold a key or a password, with their digest."""
    hidden = dict(options)
    if "args" in hidden:
        hidden["args_sha256"] = hashlib.sha256(json.dumps(hidden.pop("args")).encode()).hexdigest()
    return hidden


def redacted(facts: Any, key: str = "") -> Any:
    """Returns a copy of JSON-like facts that is fit to show. `key` is the one they stand under."""
    if key in _USERS_TEXT:
        return facts
    if isinstance(facts, dict):
        facts = with_hidden_args(facts) if key == "options" else facts
        return {redacted(name): redacted(value, name) for name, value in facts.items()}
    if isinstance(facts, list):
        return [redacted(each) for each in facts]
    return without_secrets(facts) if isinstance(facts, str) else facts
