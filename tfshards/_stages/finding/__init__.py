"""The stages that look for a string, or for test items, among a dataset's ids."""
