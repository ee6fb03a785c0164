"""Other projects' files of token ids."""
