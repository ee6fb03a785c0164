"""Plans, which join a run's datasets to its order, and the steps that all readers share."""
