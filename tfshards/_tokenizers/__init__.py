"""Finding a tokenizer, and one face for the libraries that run one."""
