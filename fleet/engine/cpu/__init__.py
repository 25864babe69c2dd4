"""What vLLM's CPU backend needs in order to behave as its GPU backend does."""
