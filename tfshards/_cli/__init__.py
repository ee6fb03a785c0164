"""The command line: flags, help and what is printed."""
