"""Writing a dataset back out, as arrays in other formats."""
