import json
import os

import pytest

from fleet import Sampling
from fleet.server import orders, weights
from fleet.server.refusals import Refusal, refusing

pytestmark = pytest.mark.contract

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TRL = {"n": 2, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "logprobs": 0, "echo": None}


def refusal(read, *arguments):
    with pytest.raises(Refusal) as caught, refusing():
        read(*arguments)
    return caught.value.status, caught.value.body["error"]["message"]


def test_parameters_that_ask_for_nothing_are_accepted():
    order = orders.completion({"prompt": [[1], [2]], "max_tokens": 3, "cache_salt": "4", **TRL})
    assert order == orders.Order([[1], [2]], Sampling(n=2, max_tokens=3), logprobs=True)


def test_a_chat_takes_text_in_parts_and_either_name_of_its_limit():
    parts = [{"type": "text", "text": "Hi"}]
    order = orders.chat({"messages": [{"role": "user", "content": parts}], "max_tokens": 5})
    assert order == orders.chat({**CHAT, "max_completion_tokens": 5})
    assert (order.prompts, order.sampling.max_tokens) == ([CHAT["messages"]], 5)


def test_a_chat_may_say_that_its_last_message_is_continued_but_not_that_it_is_closed():
    chat = {"messages": [*CHAT["messages"], {"role": "assistant", "content": "Hel"}]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert orders.chat(chat | continued) == orders.chat(chat)
    for body in (CHAT | continued, chat | {"add_generation_prompt": True}):
        assert "continued if it is the assistant's" in refusal(orders.chat, body)[1]


@pytest.mark.parametrize(
    ("read", "body", "named"),
    [
        (orders.completion, {"prompt": "a", "min_p": 0.1}, "min_p is not supported"),
        (orders.completion, {"prompt": "a", "echo": True}, "echo is not supported"),
        (orders.completion, {"prompt": "a", "temprature": 1}, "temprature is not supported"),
        (orders.completion, {"prompt": "a", "prompt_logprobs": 0}, "prompt_logprobs is not"),
        (orders.completion, {"prompt": "a", "temperature": 0.001}, "temperature must be"),
        (orders.completion, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (orders.completion, {"prompt": "a", "n": "many"}, "n: "),
        (orders.completion, {"prompt": ["a"] * 5, "n": 4000}, "limited to 16,384 choices"),
        (orders.completion, {"prompt": []}, "prompt"),
        (orders.completion, {}, "prompt"),
        (orders.chat, {**CHAT, "tools": [{"type": "function"}]}, "tools is not supported"),
        (orders.chat, {**CHAT, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (orders.chat, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "as text"),
        (orders.chat, {"messages": ["Hi"]}, "a role and a content"),
        (orders.generate, {"token_ids": [1], "features": {"a": 1}}, "features is not supported"),
        (orders.generate, {"token_ids": [1], "sampling_params": {"min_tokens": 2}}, "min_tokens"),
        (orders.generate, {"token_ids": "a"}, "token_ids"),
        (
            orders.generate,
            {"token_ids": [1], "sampling_params": {"stop": ["a"] * 257}},
            "stop must",
        ),
        (orders.generate, {"token_ids": [1], "sampling_params": {"stop_token_ids": 3}}, "ids must"),
        (orders.generate, {"token_ids": [1], "sampling_params": {"n": True}}, "n: True"),
        (orders.chat, {**CHAT, "stream": True, "stream_options": {"foo": 1}}, "foo is not"),
    ],
)
def test_what_would_not_be_honoured_is_refused_by_name(read, body, named):
    status, message = refusal(read, body)
    assert status == 400 and named in message


def test_weights_must_be_safetensors_under_the_root(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-2"
    for folder in (
        outside,
        *(root / name for name in ("good", "pickled", "link", "index", "pipe")),
    ):
        folder.mkdir(parents=True)
    for file in (outside / "a.safetensors", root / "good/a.safetensors", root / "pickled/a.bin"):
        file.touch()
    (root / "link/a.safetensors").symlink_to(outside / "a.safetensors")
    index = {"weight_map": {"w": "../../root-2/a.safetensors"}}
    (root / "index/model.safetensors.index.json").write_text(json.dumps(index))
    os.mkfifo(root / "pipe/a.safetensors")

    assert weights.admit("good", root) == weights.admit(str(root / "good"), root) == root / "good"
    assert refusal(weights.admit, str(root / "good"), None)[0] == 403
    for escaping in (str(outside), "../root-2", "link", "index"):
        assert refusal(weights.admit, escaping, root)[0] == 403
    for unusable in ("pickled", "absent", "pipe", "a\0", None):
        assert refusal(weights.admit, unusable, root)[0] == 400
