"""Keep what a config took from the environment out of errors, records and logs."""

import json
import re
from collections.abc import Mapping

SHORTEST = 6  # masking a value such as 4 or cuda would garble every log, and hide no secret

MASKS: dict[str, str] = {}
"""For this process: each text to hide, and what stands in for it."""


def mask(values: Mapping[str, str]) -> None:
    """Line by line, as logs are read, and also as Python and JSON would quote them."""
    for value, stand_in in values.items():
        for line in map(str.strip, value.splitlines()):
            if len(line) >= SHORTEST:
                forms = line, repr(line)[1:-1], json.dumps(line)[1:-1]
                MASKS.update(dict.fromkeys(forms, stand_in))


def masked(text: str) -> str:
    if not MASKS:
        return text
    masks = {stand_in: stand_in for stand_in in MASKS.values()} | MASKS  # never masked twice
    pattern = "|".join(map(re.escape, sorted(masks, key=len, reverse=True)))
    return re.sub(pattern, lambda found: masks[found[0]], text)
