"""The numpy readers, wrapped for PyTorch."""
