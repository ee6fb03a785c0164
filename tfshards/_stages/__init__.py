"""Stages. Each turns batches into batches."""
