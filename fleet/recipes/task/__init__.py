"""What the built-in loop learns: problems, a reward and tools."""
