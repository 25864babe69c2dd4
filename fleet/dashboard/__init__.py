"""Shows a run directory. It needs neither torch, Ray nor vLLM, and never writes a record."""
