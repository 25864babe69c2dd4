"""From the trainer's tensors to each node's weight store."""
