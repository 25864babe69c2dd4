"""The audit of the kernel lifecycle: select at construction, build once, refresh in place.

It looks at vLLM's objects by their attributes, and imports only torch.
"""
