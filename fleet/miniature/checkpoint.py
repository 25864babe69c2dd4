"""Makes the miniature's checkpoint, so that there is nothing to download."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fleet.miniature import CONFIG_FILE, NAME
from fleet.miniature.config import MiniatureConfig
from fleet.miniature.twin import KimiK3MiniatureForCausalLM

LOCK_SECONDS = 300
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def cached() -> Path:
    """The checkpoint's folder on this node. Every node makes the same bytes."""
    recipe = hashlib.sha256(CONFIG_FILE.read_bytes() + Path(__file__).read_bytes())
    cache = cached_assets_path("fleet", NAME)
    folder = cache / recipe.hexdigest()[:16]
    with FileLock(cache / ".lock", timeout=LOCK_SECONDS):
        if not folder.exists():
            partial = Path(tempfile.mkdtemp(dir=cache))
            model = random_twin(seed=0)
            model.save_pretrained(partial)
            byte_tokenizer(model.config.vocab_size).save_pretrained(partial)
            partial.rename(folder)
    return folder


def random_twin(seed: int) -> KimiK3MiniatureForCausalLM:
    config = MiniatureConfig.from_json_file(CONFIG_FILE)
    with torch.random.fork_rng(devices=[]):
        model: KimiK3MiniatureForCausalLM = KimiK3MiniatureForCausalLM._from_config(config)
    random = np.random.RandomState(seed)  # its stream is frozen, which torch's is not
    for name, tensor in model.state_dict().items():
        noise = config.initializer_range * random.standard_normal(tensor.shape)
        tensor.copy_(torch.from_numpy(noise + name.endswith("norm.weight")))
    model.eval()
    return model


def byte_tokenizer(size: int) -> PreTrainedTokenizerFast:
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    alphabet += [f"<{index}>" for index in range(len(alphabet), size)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )
