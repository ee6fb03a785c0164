"""The functions behind the commands. Each checks its options and joins a source to a writer."""
