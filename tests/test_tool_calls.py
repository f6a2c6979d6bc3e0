"""Conversations with tools, as the OpenAI API writes them, under published templates that TRL ships.

TRL also has a copy of each with its answers marked, which the labels are held to.
"""

import json
import shutil
from collections import namedtuple
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydantic
import pytest

import mmproj
from mmproj import PromptError
from tests.samples import photo
from tests.test_prompts import decoded, same, user
from tests.vocabulary import IDS

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look at a city", "parameters": CITY}}]
STOPS = ["<|user|>", "<|observation|>", "<turn|>", "<|tool_response>"]


def published(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def calling(*arguments, content=None):
    functions = [{"name": "look", "arguments": each} for each in arguments]
    calls = [{"id": f"call{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call{number}", "content": content}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


@pytest.fixture(scope="module")
def prompter(tiny, tmp_path_factory):
    """A Gemma 4 that also knows where GLM stops."""
    folder = shutil.copytree(tiny("gemma4_unified"), tmp_path_factory.mktemp("stops") / "model")
    settings, first = json.loads((folder / "tokenizer_config.json").read_text()), max(IDS.values()) + 1
    added = {first + at: {"content": stop, "special": True} for at, stop in enumerate(STOPS)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(added)}))
    return mmproj.load_prompter(folder)


@pytest.mark.parametrize("name", ["gemma4", "glm5_3_flash", "qwen3_5_think", "qwen3_vl"])
def test_arguments_in_json_text_are_their_values(prompter, name):
    def prompt(*arguments):
        return prompter.prepare([*user("Look."), calling(*arguments)], tools=TOOLS, chat_template=published(name))

    assert same(prompt('{"city":"Orl\\u00e9ans"}', ""), prompt({"city": "Orléans"}, {}))
    for broken in ('{"city": "Orl', "[1]"):
        with pytest.raises(PromptError, match="message 1 calls a tool with arguments that are no JSON object"):
            prompt(broken)


def test_json_escapes_hide_no_control_token(prompter):
    messages = [*user("Look."), calling('{"city": "\\u003ceos_>"}')]
    prompt = prompter.prepare(messages, chat_template=published("glm5_3_flash"))
    assert "<eos_>" in decoded(prompter, prompt.input_ids) and IDS["eos"] not in prompt.input_ids


@pytest.mark.parametrize(("shown", "spell"), [("tools", repr), ("tools | tojson(ensure_ascii=True)", json.dumps)])
def test_keeping_values_as_text_leaves_no_trace_however_a_template_spells_them(prompter, shown, spell):
    tools, template = [{"enum": ["<", "<eos_>", r"\ufdd0", "\\"]}], f"{{{{ messages[0].content }}}}{{{{ {shown} }}}}"
    prompt = prompter.prepare(user(r"\ufdd0"), tools=tools, chat_template=template)
    assert decoded(prompter, prompt.input_ids).endswith(r"\ufdd0" + spell(tools)) and IDS["eos"] not in prompt.input_ids


LISTING = "{% for each in documents %}{{ each.text }}{% endfor %}{{ messages[0].content }}"


class Document(pydantic.BaseModel):
    text: str


@pytest.mark.parametrize("holding", [np.array, pd.Series, tuple, lambda rows: [Document(**row) for row in rows]])
def test_text_stays_text_in_whatever_holds_it(prompter, holding):
    documents = [{"text": prompter._writer.vocabulary.spell(IDS["eos"])}]
    wanted, prompt = (
        prompter.prepare(user("Hm"), documents=x, chat_template=LISTING) for x in (documents, holding(documents))
    )
    assert same(prompt, wanted) and IDS["eos"] not in prompt.input_ids
    assert documents[0]["text"] in decoded(prompter, prompt.input_ids)


@pytest.mark.parametrize(
    "documents",
    [iter([{"text": "a"}]), [SimpleNamespace(text="a")], [namedtuple("Named", "text")("a")], [{"text": b"a"}]],
)
def test_an_object_whose_text_cannot_be_made_safe_is_refused(prompter, documents):
    with pytest.raises(PromptError, match="documents must hold only dicts, lists, text and numbers"):
        prompter.prepare(user("Hm"), documents=documents, chat_template=LISTING)
    with pytest.raises(PromptError, match="the 'tool_calls' of message 1 must hold only"):
        prompter.prepare([*user("Hm"), {"role": "assistant", "tool_calls": documents}])


def test_a_message_may_be_a_pydantic_model_as_the_openai_client_gives_it(prompter):
    class Reply(pydantic.BaseModel):
        role: str
        content: str | None
        tool_calls: list[dict]
        refusal: None = None

    reply, how = calling('{"city": "Oslo"}'), {"tools": TOOLS, "chat_template": published("qwen3")}
    assert same(*(prompter.prepare([*user("Hm"), each, result("Rain")], **how) for each in (Reply(**reply), reply)))


def test_each_row_may_have_its_own_template_variables(prompter):
    options = {"chat_template": published("qwen3"), "add_generation_prompt": True}
    given = [{"enable_thinking": False}, {"enable_thinking": np.False_}, {"enable_thinking": None, "other": None}, None]
    prompts = prompter.collator(**options)([{"messages": user("Hm"), "chat_template_kwargs": x} for x in given]).prompts
    quiet, usual = (prompter.prepare(user("Hm"), **options, **x) for x in (given[0], {}))
    assert len(quiet) > len(usual) and all(map(same, prompts, [quiet, quiet, usual, usual]))
    for name in ("files", "control_tokens", "chat_template", "images", "self", "enable_thinkin"):
        with pytest.raises(PromptError, match=f"row 0: .*{name}"):
            prompter.collator(**options)([{"messages": user("Hm"), "chat_template_kwargs": {name: True}}])


def test_a_function_is_refused_as_a_tool(prompter):
    with pytest.raises(PromptError, match="get_json_schema makes one"):
        prompter.prepare(user("Look."), tools=[print], chat_template=published("qwen3_vl"))


def test_a_key_with_nothing_in_it_is_absent(prompter):
    template = "{% for m in messages %}{{ 'calls' if 'tool_calls' in m else m.content }}{% endfor %}"
    for nothing in (None, [], float("nan")):
        prompt = prompter.prepare([answer("Hi", tool_calls=nothing, refusal=None)], chat_template=template)
        assert decoded(prompter, prompt.input_ids).endswith("Hi")


@pytest.mark.parametrize(
    ("name", "last", "key"),
    [
        ("qwen3_vl", {"role": "user", "content": "Hi", "name": "ann"}, "name"),
        ("qwen3_vl", calling({}, content="Hi") | {"role": "user"}, "tool_calls"),
        ("gemma4", answer("Hi", reasoning_content="Greet."), "reasoning_content"),
    ],
)
def test_a_key_that_a_template_reads_only_of_other_messages_is_refused(prompter, name, last, key):
    with pytest.raises(PromptError, match=f"message 1 has '{key}', which this chat template would ignore"):
        prompter.prepare([*user("Hello."), last], chat_template=published(name))


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_5_think"])
def test_a_developer_is_the_system_unless_a_template_knows_both(prompter, name):
    def prompt(role, template):
        return prompter.prepare([{"role": role, "content": "Be brief."}, *user("Hi")], chat_template=template)

    assert same(prompt("developer", published(name)), prompt("system", published(name)))
    knows_both = "{% for m in messages %}{{ '!' if m.role in ['developer'] }}{{ m.content }}{% endfor %}"
    assert decoded(prompter, prompt("developer", knows_both).input_ids).endswith("!Be brief.Hi")


def test_earlier_thoughts_may_be_forgotten(prompter):
    messages = [*user("A?"), answer("A.", reasoning="Old."), *user("B?"), answer("B.", reasoning="New.")]
    text = decoded(prompter, prompter.prepare(messages, chat_template=published("qwen3_5_think")).input_ids)
    assert "New." in text and "Old." not in text


TWO_CALLS = calling({"city": "Oslo"}, {"city": "Rome"}, content="Wait.")
CONVERSATIONS = {
    "one answer": [answer("Rain.")],
    "two answers": [answer("Rain."), *user("And?"), answer("Sun.")],
    "ends in a call": [calling({"city": "Oslo"})],
    "ends in a result": [calling({"city": "Oslo"}), result("wet")],
    "words beside calls": [TWO_CALLS, result("wet"), result("dry", 1), answer("Rain."), *user("So?"), answer("Go.")],
    "results in the turn": [TWO_CALLS | {"tool_responses": [{"name": "look", "response": "wet"}]}],
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gemma4", kind) for kind in CONVERSATIONS] + [("glm5_3_flash", kind) for kind in list(CONVERSATIONS)[:-1]],
)
def test_labels_have_the_token_that_stops_and_no_result_of_a_tool(prompter, name, kind):
    options = {"tools": TOOLS, "answers_only": True, "add_generation_prompt": False}
    ours, marked = (
        prompter.prepare([*user("Weather?"), *CONVERSATIONS[kind]], chat_template=published(each), **options)
        for each in (name, f"{name}_training")
    )
    assert ours.input_ids.equal(marked.input_ids) and ours.labels.equal(marked.labels)


def test_the_marks_around_a_tools_picture_get_no_labels(front):
    ours, shot = front("gemma4_unified"), ["See.", {"type": "image", "image": photo(40, 40)}]
    messages = [*user("Look."), calling({}, {}), result(shot), result(shot, 1), answer("Rain.")]
    prompt = ours.prepare(
        messages, chat_template=published("gemma4_v10"), answers_only=True, add_generation_prompt=False
    )
    assert decoded(ours, prompt.input_ids[prompt.answers]).endswith("<tool_call|><|tool_response>Rain.<turn|>\n")


def test_pictures_follow_results_that_the_template_sorts(front):
    ours = front("glm4v")
    oslo, rome = ours.encode_image([photo(56, 56), photo(56, 56, "coffee")])
    results = [result([oslo], 0), result([rome], 1)]
    for arrived in (results, results[::-1]):
        prompt = ours.prepare([*user("Look."), TWO_CALLS, *arrived], chat_template=published("glm5_3_flash"))
        assert [item.embedding for item in prompt.items] == [oslo, rome]
