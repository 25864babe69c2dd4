"""The built-in trainer, which `fleet run` starts. Read job.py first, and then loop.py."""
