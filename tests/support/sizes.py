"""A random model with the sizes of SmolLM2-135M, which `make run` trains."""

from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from tests.support.models import tiny_model

DEFAULT_SIZES = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
NARROW = {
    "vocab_size": 2048,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "initializer_range": 0.05,
}
"""A third of the width and the same depth, over which rounding errors grow."""


def default_sized_folder(folder, *, narrow=False):
    """Its logits are spread widely, so that other weights give plainly other logprobs."""
    model = tiny_model(**{"initializer_range": 0.03} | DEFAULT_SIZES | (NARROW if narrow else {}))
    model.model.norm.weight.data.fill_(3)
    model.save_pretrained(folder)
    byte_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return folder
