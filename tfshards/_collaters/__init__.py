"""The collaters that work with every reader. They import a library only for a batch of its own."""
