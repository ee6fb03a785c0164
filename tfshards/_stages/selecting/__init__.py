"""The stages that choose among a dataset's documents or rows, and label them."""
