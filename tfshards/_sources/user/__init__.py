"""Rows that a user's own code gives."""
