"""What a replica finds itself running on."""

from vllm.platforms import current_platform


def on_sm100() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability_family(100))
