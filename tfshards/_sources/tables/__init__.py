"""Records as typed rows, for `import-table`."""
