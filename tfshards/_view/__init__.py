"""Showing a dataset to people, in a terminal or as a page."""
