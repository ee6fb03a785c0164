"""The batch readers for PyTorch, and the mixin for its trainers. They never import TensorFlow."""

from tfshards._base.errors import import_extra

import_extra("torch", "torch", "tfshards.torch")

from tfshards._torch.batches import eval_batches, train_batches  # noqa: E402
from tfshards._torch.mixin import PlanMixin  # noqa: E402
from tfshards._torch.transformers import for_transformers  # noqa: E402

__all__ = ["PlanMixin", "eval_batches", "for_transformers", "train_batches"]
