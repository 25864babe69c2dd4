"""All that touches vLLM: the replica's actor, and what runs in each of its workers."""
