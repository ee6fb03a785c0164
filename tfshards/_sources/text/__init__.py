"""Plain text, archives and Python strings, beside files of records."""
