"""The parts of the scripts in `tools/` that differ from the commands, to match the originals."""
