"""Sources. Each knows a format, lists its tasks, and reads a task as batches."""
