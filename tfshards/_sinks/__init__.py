"""Sinks. Each writes batches as a dataset, or as an export."""
