"""Datasets and other TFRecord files, as a source of rows or of tokens."""
