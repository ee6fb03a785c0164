"""Plans: the datasets of a run joined to its order, and what every reader does with them."""
