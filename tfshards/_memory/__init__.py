"""What `tfshards.memory` offers."""

from tfshards._base import lazy

__getattr__, __dir__, __all__ = lazy.names_in_stub(
    __name__, __file__, public_name="tfshards.memory"
)
