"""4-bit float codecs. They need torch, and numba on a CPU or Triton on a GPU."""
