"""Records as typed columns."""
