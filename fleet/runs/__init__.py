"""The run directory: its records, their writer and their reader."""
