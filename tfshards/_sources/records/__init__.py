"""One reader for each format of records, for every command that takes records."""
