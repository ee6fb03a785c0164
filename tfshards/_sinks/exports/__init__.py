"""A dataset in another format, or the metadata that another reader needs."""
