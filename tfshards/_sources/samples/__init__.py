"""Whole files as rows, for `import-files`."""
