"""The numpy readers, as PyTorch wants them."""
