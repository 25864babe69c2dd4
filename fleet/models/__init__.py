"""What is known of a model without an engine: its files, its shape and its tokenizer."""
