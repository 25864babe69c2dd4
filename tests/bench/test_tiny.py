import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from fleet.bench.tiny import FIRST_MARKER, PIXELS, VISION, VOCABULARY
from tests.support.models import load, save, tiny_model


@pytest.mark.parametrize("kind", VISION)
def test_an_image_moves_a_vision_models_logprobs(kind, tmp_path):
    folder = save(tiny_model(kind), tmp_path)
    model, processor = load(folder), AutoProcessor.from_pretrained(folder)
    assert len(processor.tokenizer) == VOCABULARY

    def logprobs(colour):
        image = Image.new("RGB", (PIXELS, PIXELS), colour)
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert (inputs["input_ids"] == FIRST_MARKER).sum() == 4
        with torch.no_grad():
            return model(**inputs).logits[0, -8:].float().log_softmax(-1)

    gap = (logprobs("red") - logprobs("blue")).abs().mean()
    assert gap > 0.1
