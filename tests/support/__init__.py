"""Oracles and generated inputs that several test modules share."""
