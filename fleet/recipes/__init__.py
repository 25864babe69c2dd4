"""The built-in GRPO job."""
