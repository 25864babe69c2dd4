"""All that touches vLLM: a replica's engine, and what runs in each of its workers."""
