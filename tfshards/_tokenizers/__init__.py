"""Finds a tokenizer, and gives the libraries that can run it a common interface."""
