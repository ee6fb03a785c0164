"""Text as a source of tokens: files, documents, safe cuts and tokenizer engines."""
