"""All that puts a fleet on Ray: the local head, placement, and the actors."""
