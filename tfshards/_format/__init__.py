"""The files of a dataset: how they are encoded, and how to read them without TensorFlow."""
