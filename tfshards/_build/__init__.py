"""Runs a source, its stages and a sink: locally or on Beam, and so that a rerun resumes."""
