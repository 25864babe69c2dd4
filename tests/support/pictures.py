"""Random pictures, and rollouts that have seen them."""

import io

import numpy as np
from PIL import Image

from fleet import Rollout


def picture(seed, width=32):
    pixels, file = np.random.default_rng(seed).integers(0, 256, (32, width, 3)), io.BytesIO()
    Image.fromarray(pixels.astype("uint8")).save(file, "PNG")
    return file.getvalue()


def question(vision, images):
    return "look " + f"{vision.processor.image_token} " * len(images) + "what?"


def rollout_with(vision, images, tokens):
    text = question(vision, images)
    prompt = vision.expand(text, images) if images else vision.processor.tokenizer.encode(text)
    return Rollout(
        prompt_ids=prompt, token_ids=tokens, logprobs=[-6.0] * len(tokens), images=tuple(images)
    )
