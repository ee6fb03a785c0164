"""Trains a Keras model on a plan."""
