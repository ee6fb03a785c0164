"""The columns in which an export has a token dataset's marks, as one bool for each token."""

from tfshards._format.marks import PADDING, TARGET

MASK_COLUMN, PADDING_COLUMN = "loss_mask", "is_padding"
MARK_OF_COLUMN = {MASK_COLUMN: TARGET, PADDING_COLUMN: PADDING}
IGNORED_LABEL = -100  # The label of a token that is no target, in PyTorch and transformers.
