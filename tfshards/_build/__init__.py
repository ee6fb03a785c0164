"""The write path: runs a source's tasks, cuts shards and commits the dataset."""
