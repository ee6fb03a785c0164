"""The batch readers in numpy, which need no TensorFlow."""
