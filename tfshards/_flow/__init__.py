"""What sources, stages and sinks hand to each other: batches, and flows of them."""
