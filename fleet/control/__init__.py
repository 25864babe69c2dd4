"""The control plane: plain asyncio classes, and the Ray plumbing that hosts them."""
