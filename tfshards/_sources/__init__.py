"""One module per kind of input. Each lists its tasks, and reads one task as numpy batches."""
