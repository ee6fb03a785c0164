"""Large tables of vectors, searches in them, and collaters that attach their rows to a batch.

Arrays, passages and kNN indexes need no TensorFlow. The other names import it on first use.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfshards._memory import *  # noqa: F403
else:
    from tfshards._memory import __all__, __dir__, __getattr__  # noqa: F401
