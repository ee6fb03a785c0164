"""Text as token ids: documents, safe cuts and encoding."""
