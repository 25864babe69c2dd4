"""The checkpoint's own weights, in BF16."""

from fleet.profiles import Profile


class Bf16(Profile, name="bf16"):
    kernels = "the platform's BF16 kernels"
