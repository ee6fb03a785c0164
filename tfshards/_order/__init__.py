"""Decides which example each row of each batch gets. It uses neither I/O nor TensorFlow.

Users' checkpoints depend on every constant and formula here, except for those in `spans` and
`pool`, which only decide when an example is read. `docs/architecture.md` explains the terms (turn,
lane, block, round, piece and span).
"""
