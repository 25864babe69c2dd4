"""Keys by which the router recognizes a prompt that repeats or continues an earlier one."""

from array import array

import xxhash

BLOCK = 32


def prefix_keys(prompt: list[int]) -> list[int]:
    """One for each run of whole blocks from the start, the longest first.

    The router remembers only a prompt's longest. So a conversation's next turn finds the last, and
    prompts that merely share a system message do not crowd together.
    """
    tokens, state, keys = memoryview(array("i", prompt)), xxhash.xxh3_64(), []
    for start in range(0, max(1, len(prompt) - BLOCK + 1), BLOCK):
        state.update(tokens[start : start + BLOCK])
        keys.append(state.intdigest())
    return keys[::-1]
