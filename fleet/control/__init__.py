"""The control plane: plain asyncio classes, which know nothing of Ray."""
