from collections import deque

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from fleet.model import Model
from fleet.prompts import PromptEncoder
from fleet.rollout import MAX_PROMPT_CHARS, MAX_TOKENS


@pytest.fixture(scope="module")
def encoder(tiny_llama):
    return PromptEncoder(Model.find(str(tiny_llama)))


@pytest.mark.parametrize("container", [list, tuple, deque, np.array, torch.tensor])
def test_token_ids_pass_through(encoder, container):
    assert encoder.encode(container([5, 6])) == [5, 6]


def test_text_and_chat_are_tokenized(encoder, tiny_llama):
    decode = AutoTokenizer.from_pretrained(tiny_llama).decode
    assert decode(encoder.encode("héllo")) == "héllo"
    chat = [{"role": "user", "content": "hi"}]
    assert decode(encoder.encode(chat)) == "<user>hi<assistant>"
    assert encoder.encode(np.array(chat)) == encoder.encode(chat)  # as pandas reads Parquet


@pytest.mark.parametrize(
    "prompt",
    [
        [],
        "",
        None,
        5,
        [1.5],
        [-1],
        [320],
        [[1]],
        b"ab",
        bytearray(b"ab"),
        frozenset([1]),
        np.array(3),
        "\ud800",
        [{}],
        [{"role": "user"}],
        {"a": 1},
    ],
    ids=ascii,
)
def test_a_bad_prompt_becomes_a_failed_rollout(encoder, prompt):
    rollout = encoder.encode(prompt)
    assert rollout.error == "invalid_prompt"
    assert rollout.error_detail.encode()


def test_a_prompt_past_the_limit_is_not_tokenized(encoder):
    for prompt in ("x" * (MAX_PROMPT_CHARS + 1), range(MAX_TOKENS + 1)):
        assert encoder.encode(prompt).error == "prompt_too_long"
