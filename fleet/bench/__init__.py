"""The benchmarks of `fleet bench`, which suite.py lists. Each measures a baseline too."""
