"""Whole documents, arranged into packs of one length."""
