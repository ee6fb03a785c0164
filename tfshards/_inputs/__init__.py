"""Finding the files that a user names, for the writers and the readers alike."""
