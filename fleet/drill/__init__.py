"""`fleet drill`: prove that a model reloads correctly on this hardware."""
