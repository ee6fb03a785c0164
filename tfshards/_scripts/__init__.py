"""What the scripts in `tools/` do differently from the commands, to act as the originals did."""
