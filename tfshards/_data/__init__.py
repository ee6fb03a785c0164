"""The `tf.data` readers."""
