"""Conversations as tokens with a loss mask."""
