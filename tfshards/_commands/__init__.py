"""The public functions. One that writes names its source, its stages and its sink."""
