import json
import os

import pytest
from PIL import Image

from fleet import Sampling
from fleet.server.generate import parse_generate
from fleet.server.openai import parse_chat, parse_completion
from fleet.server.protocol import ApiError, Query, api_errors
from fleet.server.weights import allowed_folder

pytestmark = pytest.mark.contract

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TRL = {"n": 2, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "logprobs": 0, "echo": None}


def refusal(read, *arguments):
    with pytest.raises(ApiError) as caught, api_errors():
        read(*arguments)
    return caught.value.status, caught.value.body["error"]["message"]


def test_parameters_that_ask_for_nothing_are_accepted():
    query = parse_completion({"prompt": [[1], [2]], "max_tokens": 3, "cache_salt": "4", **TRL})
    assert query == Query([[1], [2]], Sampling(n=2, max_tokens=3), logprobs=True)


def test_a_chat_takes_text_in_parts_and_either_name_of_its_limit():
    parts = [{"type": "text", "text": "Hi"}]
    query = parse_chat({"messages": [{"role": "user", "content": parts}], "max_tokens": 5})
    assert query == parse_chat({**CHAT, "max_completion_tokens": 5})
    assert (query.prompts, query.sampling.max_tokens) == ([CHAT["messages"]], 5)


def test_a_chat_takes_tool_history_as_openai_writes_it():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    ((_, read),) = parse_chat({"messages": [*CHAT["messages"], calling]}).prompts
    assert (read["content"], read["tool_calls"][0]["function"]["arguments"]) == ("", {"a": 1})


def test_a_chat_may_say_that_its_last_message_is_continued_but_not_that_it_is_closed():
    chat = {"messages": [*CHAT["messages"], {"role": "assistant", "content": "Hel"}]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert parse_chat(chat | continued) == parse_chat(chat)
    for body in (CHAT | continued, chat | {"add_generation_prompt": True}):
        assert "continued if it is the assistant's" in refusal(parse_chat, body)[1]


@pytest.mark.parametrize(
    ("read", "body", "named"),
    [
        (parse_completion, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
        (parse_completion, {"prompt": "a", "logit_bias": {"5": 101}}, "logit_bias must be"),
        (parse_completion, {"prompt": "a", "logit_bias": {"a": 1}}, "logit_bias must be"),
        (parse_completion, {"prompt": "a", "structured_outputs": {"xml": "a"}}, "one of json"),
        (parse_completion, {"prompt": "a", "response_format": {"type": "a"}}, "response_format"),
        (
            parse_completion,
            {"prompt": "a", "min_tokens": 1, "stop_token_ids": [*range(101)]},
            "up to 100 token ids, with min_tokens",
        ),
        (parse_chat, {**CHAT, "tool_choice": "required"}, "tool_choice: expected"),
        (parse_chat, {**CHAT, "chat_template_kwargs": {"chat_template": "a"}}, "cannot be set"),
        (parse_chat, {**CHAT, "session_id": "a" * 257}, "session_id: limited"),
        (
            parse_chat,
            {
                **CHAT,
                "response_format": {"type": "json_object"},
                "structured_outputs": {"regex": "a"},
            },
            "only one of",
        ),
        (parse_chat, {**CHAT, "echo": True}, "echo is not supported"),
        (parse_completion, {"prompt": "a", "temprature": 1}, "temprature is not supported"),
        (parse_completion, {"prompt": "a", "prompt_logprobs": -1}, "prompt_logprobs must"),
        (parse_completion, {"prompt": "a", "temperature": 0.001}, "temperature must be"),
        (parse_completion, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (parse_completion, {"prompt": "a", "n": "many"}, "n: "),
        (parse_completion, {"prompt": ["a"] * 5, "n": 4000}, "limited to 16,384 choices"),
        (parse_completion, {"prompt": []}, "prompt"),
        (parse_completion, {}, "prompt"),
        (parse_chat, {**CHAT, "tools": [{"type": "function"}]}, "tools: expected up to"),
        (parse_chat, {**CHAT, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (parse_chat, {"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "as text"),
        (parse_chat, {"messages": ["Hi"]}, "a role and a content"),
        (parse_chat, {"messages": [{"role": "assistant", "tool_calls": [7]}]}, "with a name"),
        (parse_generate, {"token_ids": [1], "features": {"a": 1}}, "features is not supported"),
        (parse_generate, {"token_ids": [1], "sampling_params": {"min_tokens": -2}}, "min_tokens"),
        (parse_generate, {"token_ids": "a"}, "token_ids"),
        (
            parse_generate,
            {"token_ids": [1], "sampling_params": {"stop": ["a"] * 257}},
            "stop must",
        ),
        (parse_generate, {"token_ids": [1], "sampling_params": {"stop_token_ids": 3}}, "ids must"),
        (parse_generate, {"token_ids": [1], "sampling_params": {"n": True}}, "n: True"),
        (parse_chat, {**CHAT, "stream": True, "stream_options": {"foo": 1}}, "foo is not"),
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

    assert allowed_folder("good", root) == allowed_folder(str(root / "good"), root) == root / "good"
    assert refusal(allowed_folder, str(root / "good"), None)[0] == 403
    for escaping in (str(outside), "../root-2", "link", "index"):
        assert refusal(allowed_folder, escaping, root)[0] == 403
    for unusable in ("pickled", "absent", "pipe", "a\0", None):
        assert refusal(allowed_folder, unusable, root)[0] == 400


@pytest.mark.parametrize("key", ["image_url", "image", "url", "path"])
def test_a_chat_opens_no_image_by_its_path(key, tmp_path):
    Image.new("RGB", (8, 8)).save(file := tmp_path / "a.png")
    chat = {"messages": [{"role": "user", "content": [{"type": "image", key: str(file)}]}]}
    status, message = refusal(parse_chat, chat)
    assert status == 400 and "so give a data: URL" in message
