"""Exact, fast and reproducible TFRecord shards for `tf.data`.

The names in `__all__`, here and in the modules `keras`, `memory`, `numpy` and `torch`, are
the public interface.
"""

from tfshards._base import lazy as _lazy

__version__ = "0.3.0"

# `from tfshards import *` must neither need PyTorch nor hide the real numpy or Keras.
__getattr__, __dir__, __all__ = _lazy.names_in_stub(
    __name__, __file__, public_name=__name__, unlisted_modules=("keras", "numpy", "torch")
)
