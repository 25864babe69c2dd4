"""The problems of a task: read from a dataset or generated, and drawn for each step."""
