"""Reading an experiment's config: nested dicts, or an `ml_collections.ConfigDict`."""

from typing import Any

from tfshards._base.errors import OptionError, check_int

ENCODER = "model_config.encoder_config"
_REQUIRED = object()


class Config:
    def __init__(self, content: Any) -> None:
        self._content = content

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Returns the value at a dotted `key`, such as `a.b`. A value of None counts as absent."""
        value = self._content
        for name in key.split("."):
            value = value.get(name) if hasattr(value, "get") else getattr(value, name, None)
        if value is None and default is _REQUIRED:
            raise OptionError(f"The config has no {key}.")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        return check_int(key, self.get(key, default), 1)
