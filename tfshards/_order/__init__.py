"""Which example each row of each batch gets: arithmetic, free of I/O and of TensorFlow.

Users' checkpoints depend on every constant and formula here, but for those of `spans` and `pool`,
which only decide when an example is read. `docs/architecture.md` explains the words.
"""
