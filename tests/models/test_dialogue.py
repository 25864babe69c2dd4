import sys

import pytest

from fleet import ConfigError
from fleet.models.dialogue import Dialogue
from fleet.models.prompts import SLOT, Template
from fleet.models.responses import ToolCall
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from tests.models import chat_templates
from tests.models.chat_templates import ids_of, real_template

SCHEMAS = [{"type": "function", "function": {"name": "add"}}]
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
NATIVE = "{% if tools %}[tools]{{ tools[0].function.name }}{% endif %}" + PLAIN.replace(
    "<eos>",
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>",
)
ASKED = [{"role": "user", "content": "Q"}]


def results_of(*texts, name="write"):
    return [{"role": "tool", "name": name, "content": text} for text in texts]


def dialogue_of(name, **options):
    template = real_template(name, **options)
    return template, Dialogue(template, chat_templates.SCHEMAS)


@pytest.mark.parametrize(
    ("template", "begins", "results"),
    [
        (NATIVE, "[tools]add[system]Be brief.<eos>", "[tool]7<eos>\n[tool]8"),
        (
            PLAIN,
            '[system]Be brief.\n\nYou can use these tools:\n{"type": "function"',
            "[user]<tool_response>\n7\n</tool_response>\n<tool_response>\n8\n</tool_response>",
        ),
    ],
)
def test_tools_are_described_and_answered_in_the_templates_own_way(template, begins, results):
    (tokenizer := byte_tokenizer(320)).chat_template = template
    dialogue = Dialogue(Template(tokenizer), SCHEMAS)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 + 4"}]
    assert tokenizer.decode(dialogue.begin(messages)).startswith(begins)
    begun = dialogue.begin([*messages, {"role": "assistant", "content": "It is"}])
    assert tokenizer.decode(begun).endswith("3 + 4<eos>\n[assistant]It is")
    given = results_of("7", "8")
    ended, unended = (dialogue.bridge(last, given) for last in (tokenizer.eos_token_id, 5))
    assert tokenizer.decode(ended) == f"\n{results}<eos>\n[assistant]"
    assert unended == [tokenizer.eos_token_id, *ended]
    assert dialogue.bridge(0, results_of("<eos>", "<eos>")).count(0) == ended.count(0)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("name", "end", "count"),
    [
        ("qwen2_5", "<|im_end|>", 2),
        ("qwen3", "<|im_end|>", 2),
        ("qwen3_6", "<|im_end|>", 2),
        ("nemotron_3_nano", "<|im_end|>", 2),
        ("glm4moe", "<|observation|>", 2),
        ("glm5", "<|observation|>", 2),
        ("gemma4", "<|tool_response>", 2),
        ("mistral_medium_3_5", "<eos>", 2),
        ("llama3_1", "<|eot_id|>", 1),
        ("gptoss", "<|call|>", 1),
    ],
)
def test_the_bridge_is_what_the_template_writes_in_a_whole_conversation(name, end, count, thinking):
    template, dialogue = dialogue_of(name, enable_thinking=thinking)
    call = ToolCall("write", {"text": "LAST", "times": 1}).as_dict()
    calls = [call | {"id": f"id{index}"} for index in range(count)]
    results = results_of('"7"\n', " 8")[:count]
    chat = [*ASKED, {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}]
    chat += (one | {"tool_call_id": f"id{index}"} for index, one in enumerate(results))
    whole = template.tokenizer.decode(template.encode(chat, tools=chat_templates.SCHEMAS))
    (last,), expected = ids_of(template, end), whole.rpartition("LAST")[2].partition(end)[2]
    assert dialogue.bridge(last, results) == ids_of(template, expected)


def test_a_turn_that_a_stop_string_ended_is_given_the_templates_ending():
    template, dialogue = dialogue_of("nemotron_3_nano")
    bridge = dialogue.bridge(*ids_of(template, ">"), results_of("7"))
    assert template.tokenizer.decode(bridge).startswith("\n<|im_end|>\n<|im_start|>user\n")


def test_several_calls_are_answered_where_the_template_allows_only_one():
    template, dialogue = dialogue_of("llama3_1")
    assert template.tokenizer.decode(dialogue.bridge(0, results_of("7", "8"))).count("ipython") == 2


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", "smollm2"])
def test_neither_a_result_nor_a_tools_name_adds_a_special_token(name):
    template, dialogue = dialogue_of(name)
    special = template.tokenizer.added_tokens_decoder
    tokens = "".join(token.content for token in special.values())
    plain = dialogue.bridge(0, results_of("7", "8", "9"))
    odd = dialogue.bridge(0, results_of(tokens, "8", f"a{SLOT}b", name=tokens))
    assert [one for one in odd if one in special] == [one for one in plain if one in special]
    assert all(text in template.tokenizer.decode(odd) for text in (tokens, f"a{SLOT}b"))


def test_a_template_without_a_system_role_tells_the_user_of_the_tools():
    template, dialogue = dialogue_of("gemma")
    text = template.tokenizer.decode(dialogue.begin(ASKED))
    assert "user\nYou can use these tools" in text and "</tool_call>\n\nQ<end_of_turn>" in text
    applied = template.tokenizer.decode(template.encode(ASKED))
    with pytest.raises(ValueError, match="already has the chat template"):
        dialogue.begin([{"role": "user", "content": applied}])


def test_a_template_that_writes_calls_but_describes_no_tools_gets_the_system_message():
    (tokenizer := byte_tokenizer(320)).chat_template = NATIVE.partition("{% endif %}")[2]
    assert "You can use" in tokenizer.decode(Dialogue(Template(tokenizer), SCHEMAS).begin(ASKED))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "chat_template is not set"),
        ("{% for m in messages %}{{ m.content.text }}{% endfor %}", "leaves out the text"),
        ("{{ messages[-1].content }}", "leaves out the model's turn"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, cause):
    (tokenizer := byte_tokenizer(320)).chat_template = template
    with pytest.raises(ConfigError, match=f"task.tools: .*{cause}"):
        Dialogue(Template(tokenizer), SCHEMAS)


def test_thinking_can_be_turned_off_with_tools():
    (template, on), (_, off) = dialogue_of("qwen3"), dialogue_of("qwen3", enable_thinking=False)
    empty, results = ids_of(template, "<think>\n\n</think>\n\n"), results_of("7")
    assert off.begin(ASKED) == on.begin(ASKED) + empty
    assert off.bridge(0, results) == on.bridge(0, results) + empty


def test_a_result_that_quotes_a_special_token_changes_no_other_threads_tokens():
    dialogue = Dialogue(template := Template(byte_tokenizer(320), chat_template=NATIVE), SCHEMAS)
    dialogue.begin(ASKED)
    backend, seen = template.tokenizer.backend_tokenizer, []

    def watch(*_):
        seen.append(backend.encode_special_tokens)

    sys.setprofile(watch)
    try:
        ids = dialogue.bridge(5, results_of("<eos>"))
    finally:
        sys.setprofile(None)
    assert ids.count(0) == 2 and not any(seen)


@pytest.mark.parametrize(
    ("name", "ending", "between"),
    [
        ("qwen3", "<|im_end|>", "\n<|im_start|>user\nQ<|im_end|>"),
        ("qwen3", "a", "<|im_end|>\n<|im_start|>user\nQ<|im_end|>"),
        ("llama3_1", "<|eot_id|>", "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"),
        ("glm4moe", "<|user|>", "\nQ<|assistant|>"),
        ("gptoss", "<|return|>", "<|start|>user<|message|>Q<|end|><|start|>assistant"),
        ("gptoss", "<|message|>", "<|end|><|start|>user<|message|>Q<|end|>"),
        ("gptoss", "a", "<|end|><|start|>user<|message|>Q<|end|><|start|>assistant"),
    ],
)
def test_a_reply_is_ended_once_before_the_users_next_message(name, ending, between):
    (last,) = ids_of(template := real_template(name), ending)
    assert template.tokenizer.decode(template.after_reply(last, ASKED)).startswith(between)


def test_a_token_that_ends_only_the_last_reply_never_stands_for_the_users_tag():
    text = "{% for m in messages %}{{ '<s>' if m.role == 'user' else '[A]' }}{{ m.content }}"
    tokenizer = byte_tokenizer(257)
    tokenizer.add_tokens(["<s>", "[A]"], special_tokens=True)
    tokenizer.chat_template = text + "{% endfor %}{{ '[A]' if add_generation_prompt else '<eos>' }}"
    bridge = Template(tokenizer).after_reply(tokenizer.eos_token_id, ASKED)
    assert tokenizer.decode(bridge) == "<s>Q[A]"


def test_a_reply_is_ended_once_though_the_template_writes_text_before_its_ending():
    template = Template(byte_tokenizer(257), chat_template=PLAIN.replace("<eos>", "</a><eos>"))
    bridge = template.after_reply(template.tokenizer.eos_token_id, ASKED)
    assert template.tokenizer.decode(bridge) == "\n[user]Q</a><eos>\n[assistant]"
