"""Finding equal and similar documents."""
