"""The batch readers for any trainer: they give numpy arrays, and never import TensorFlow."""

from tfshards._numpy.batches import eval_batches, train_batches

__all__ = ["eval_batches", "train_batches"]
