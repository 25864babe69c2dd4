"""A fleet behind HTTP, for outside trainers."""
