"""Training with Keras."""

from tfshards._base.errors import may_need_tensorflow

with may_need_tensorflow("tfshards.keras"):
    from tfshards._keras.fit import fit

__all__ = ["fit"]
