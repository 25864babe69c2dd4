"""The run directory: its records and their writer."""
