"""The processes that hold the model under training, and its checkpoints."""
