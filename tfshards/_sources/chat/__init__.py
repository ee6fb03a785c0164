"""Conversations as a source of tokens with a loss mask."""
