"""What is trained on, under rows with flags and under small templates with real ones' habits."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import tfshards
from tests.support.chat import CHATML, byte_tokenizer, talk, targets_of, write_lines

ASK, BAD, GOOD = *talk("q", "bad"), talk("", "good")[1]
FINE = {"messages": [ASK, GOOD]}
END = "<|im_end|>\n"
FUNCTION = {"name": "f", "arguments": {"a": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"function": FUNCTION}]}
AGENT = [ASK, CALLING, {"role": "tool", "content": "r"}, *talk("", "one", "q", "two")[1:]]
CALLS = "{% for c in m.tool_calls %}<c>{{ c.function.name }}</c>{% endfor %}"
ARGUMENTS = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}{{ c.function.name }}"


def loop(body, prompt, before="", after=""):
    prompt = f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{after}{prompt}"


def chatml(content):
    return CHATML.replace("{{ m.content }}", content)


@pytest.fixture
def write(tmp_path, out):
    def write(*rows, template=CHATML, **options):
        path = write_lines(tmp_path / "rows.jsonl", rows) if rows else options.pop("path")
        tokenizer = byte_tokenizer(tmp_path / "tokenizer", template)
        return tfshards.tokenize_chat(
            path, out, tokenizer=tokenizer, workers=1, overwrite=True, **options
        )

    return write


def all_targets(data):
    return [targets_of(data, number) for number in range(data.num_documents)]


def test_flags_are_followed_and_metadata_is_let_be(write):
    flags = [{"train": False}, {"loss": "false"}, {"step_loss_mask": 0}, {"masked": True}]
    rows = [{"messages": [ASK | flag, BAD | flag, ASK, GOOD]} for flag in flags]
    rows.append({"messages": [ASK | {"country": "NO"}, GOOD | {"masked": False, "audio": None}]})
    rows.append(FINE | {"weight": 1.0, "images": [], "mask": "User", "train_split": "a"})
    for key in ("value", "content"):
        rows.append({"messages": [ASK, GOOD | {"content": [{"type": "text", key: "good"}]}]})
    assert all_targets(write(*rows)) == [[f"good{END}"]] * len(rows)


def test_a_rows_arguments_reach_the_template(write):
    template = chatml("{{ m.content }}{{ '!' if enable_thinking }}{{ reasoning_effort }}")
    rows = [FINE | {"enable_thinking": True}, FINE | {"enable_thinking": "False"}]
    data = write(*rows, FINE | {"reasoning_effort": "?"}, template=template)
    assert all_targets(data) == [[f"good{each}{END}"] for each in ("!", "", "?")]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [ASK, GOOD | {"train_detail": [{"train": False}]}]}, '"train_detail"'),
        ({"messages": [ASK, GOOD | {"loss_weight": 0.5}]}, '"loss_weight" is 0.5'),
        ({"messages": [ASK, GOOD | {"weight": 1, "train": False}]}, "disagree: weight, train"),
        ({"messages": [ASK | {"train": True}, GOOD]}, '"train", which asks to train on'),
        ({"messages": [ASK, GOOD | {"content": [{"text": "a", "train": False}]}]}, '"train"'),
        ({"messages": [ASK | {"images": ["a.png"]}, GOOD]}, '"images"'),
        ({"messages": [ASK | {"content": [{"type": "input_audio"}]}, GOOD]}, "input_audio"),
        (
            {"messages": [ASK, GOOD | {"content": [{"type": "reasoning", "text": "r"}]}]},
            "only text",
        ),
        ({"messages": [ASK, GOOD | {"function_calls": "f()"}]}, '"function_calls"'),
        (FINE | {"Image": "a.png"}, '"image"'),
        (FINE | {"sample_weight": 2}, '"sample_weight"'),
        (FINE | {"chat_template": "a"}, '"chat_template"'),
        (FINE | {"chat_template_kwargs": {"add_generation_prompt": True}}, "add_generation_prompt"),
        (FINE | {"tools": [{"name": "weather"}]}, '"tools"'),
        (FINE | {"documents": [{"text": "a"}]}, '"documents"'),
        ({"messages": [ASK, GOOD | {"reasoning": "good"}]}, "reasoning of the last answer"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(row, problem, write):
    with pytest.raises(tfshards.InputError, match=rf"rows\.jsonl, line 2: .*{problem}"):
        write(FINE, row)


def test_the_remedies_for_flags_and_tools(write):
    assert write({"messages": [ASK | {"train": True}, GOOD]}, train_on="all").loss_mask(0).all()
    with pytest.raises(tfshards.InputError, match="drop --train_on=all"):
        write({"messages": [ASK, BAD | {"weight": 0}]}, train_on="all")
    row = FINE | {"system": "You have weather().", "tools": [{"name": "weather"}]}
    assert targets_of(write(row)) == [f"good{END}"]


def test_a_tables_column_of_images_is_seen(write, tmp_path):
    rows = [FINE | {"image": None}, FINE | {"image": {"bytes": b"\x89PNG", "path": None}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(tfshards.InputError, match=r'a\.parquet, row 2: the row has "image"'):
        write(path=tmp_path / "a.parquet")


@pytest.mark.parametrize("template", [None, "{{ messages.clear() }}"])
def test_an_error_that_stops_the_job_names_its_row(template, write):
    with pytest.raises(tfshards.InputError, match=r"rows\.jsonl, line 1: "):
        write(FINE, template=template, bad_rows="skip")


def test_inline_reasoning(write):
    row = {"messages": talk("q", "<think>a</think>a", "q", "<think>b</think>b")}
    stripped = "m.content.split('</think>')[-1]"
    with pytest.raises(tfshards.InputError, match="reasoning of the last answer, message 4"):
        write(row, template=chatml(f"{{{{ {stripped} }}}}"))
    data = write(row, template=chatml(f"{{{{ m.content if loop.last else {stripped} }}}}"))
    assert targets_of(data) == [f"a{END}", f"<think>b</think>b{END}"]
    assert data.manifest["noted"] == {"answers_with_dropped_reasoning": 1}
    empty = {"messages": talk("q", "<think>\n\n</think>b")}
    assert targets_of(write(empty, template=chatml(f"{{{{ {stripped} }}}}"))) == [f"b{END}"]


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ("<think>", "<think>r</think>a"),  # As Nemotron Nano 2.
        ("<think>{{ m.reasoning_content }}</think>", "<think>r</think>a"),  # As Kimi K2 Thinking.
        ("<think></think>", None),
    ],
)
def test_inline_reasoning_under_a_template_with_its_own_tags(own, wanted, write):
    template = chatml(f"{{% if m.role == 'assistant' %}}{own}{{% endif %}}{{{{ m.content }}}}")
    row = {"messages": talk("q", "<think>\nr</think>a")}
    if wanted:
        assert targets_of(write(row, template=template)) == [wanted + END]
        asked = write({"prompt": [*row["messages"], ASK]}, template=template, task="prompts")
        assert bytes(n for n in asked[0]["prompt_ids"] if n < 256).count(b"<think>") == 1
    else:
        with pytest.raises(tfshards.InputError, match="reasoning of the last answer"):
            write(row, template=template)
        empty = {"messages": talk("q", "<think></think>a")}
        assert targets_of(write(empty, template=template)) == [f"<think></think>a{END}"]
    with pytest.raises(tfshards.InputError, match="writes its own before that"):
        write({"messages": talk("q", "<think>unclosed")}, template=template)


@pytest.mark.parametrize(
    "before", ["{{ messages[0].role[:0] }}", "{% for m in messages[:1] %}Be kind.{% endfor %}"]
)
def test_answers_that_follow_no_question(before, write):
    hello = GOOD | {"content": "hello"}
    template = before + CHATML.replace("if add_", "if messages and add_")
    data = write({"messages": [hello, ASK, BAD, GOOD]}, template=template)
    assert targets_of(data) == [each + END for each in ("hello", "bad", "good")]


def test_tools_are_wrapped_for_a_template_that_skips_bare_ones(write):
    template = "{% for t in tools or [] if t.function %}{{ t.function.name }}{% endfor %}" + CHATML
    tool = {"name": "weather"}
    data = write(*(FINE | {"tools": [t]} for t in (tool, {"function": tool})), template=template)
    assert [bytes(data.document(n)[:7].tolist()) for n in (0, 1)] == [b"weather"] * 2


def test_tools_that_are_left_out_though_a_call_names_them(write):
    template = chatml("{{ m.content }}{{ m.tools }}" + CALLS)  # As Phi-4-mini, which has that key.
    calling = CALLING | {"tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
    with pytest.raises(tfshards.InputError, match='does not write "tools"'):
        write({"messages": [ASK, calling], "tools": [{"name": "weather"}]}, template=template)


def test_a_call_with_no_content_ends_its_turn(write):
    body = f"<{{{{ m.role }}}}>{CALLS}{{{{ m.content + '<end>' if m.content is defined }}}}"
    data = write(
        {"messages": [ASK, CALLING | {"content": None}]}, template=loop(body, "<assistant>")
    )
    assert targets_of(data) == ["<c>f</c><end>"]


def test_text_that_would_follow_a_calls_results_is_dropped_and_counted(write):
    # As Gemma 4, whose results lie within the turn that called for them.
    template = loop(
        "{% if m.role != 'tool' %}"
        "{{ '<' + m.role + '>' if loop.first or loop.previtem.role != 'tool' }}"
        + CALLS
        + "{% if m.tool_calls %}<result>{{ loop.nextitem.content if not loop.last }}{% endif %}"
        "{{ m.content + '<end>' if m.content }}{% endif %}",
        "{{ '<assistant>' if messages[-1].role != 'tool' }}",
    )
    data = write({"messages": [ASK, CALLING | {"content": "wait"}, *AGENT[2:]]}, template=template)
    assert targets_of(data) == ["<c>f</c><result>", "one<end>", "two<end>"]
    assert data.manifest["noted"] == {"tool_calls_with_dropped_text": 1}


def test_a_pair_whose_split_cannot_be_told_names_its_row(write):
    with pytest.raises(tfshards.InputError, match=r"rows\.jsonl, line 1: .*both splits"):
        write({"chosen": "a b", "rejected": "a c"}, template=None, holdout=0.5)


def test_a_message_that_is_left_out_though_its_words_recur(write):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(tfshards.InputError, match=r"drops the text of message 1 \(system\)"):
        write(FINE | {"system": "good"}, template=template)


def test_text_beside_a_call_is_counted_and_parts_are_joined(write):
    text = "m.content if m.content is string else m.content[0].text"
    template = chatml(f"{{{{ ({text}) if not m.tool_calls }}}}{CALLS}")
    parts = GOOD | {"content": [{"type": "text", "text": each} for each in "ab"]}
    data = write({"messages": [ASK, CALLING | {"content": "q"}, ASK, parts]}, template=template)
    assert targets_of(data) == [f"<c>f</c>{END}", f"ab{END}"]
    assert data.manifest["noted"] == {"tool_calls_with_dropped_text": 1}


BARE = "<{{ m.role }}>{{ m.content }}" + CALLS
TURN = "<turn>" + BARE
IS_LAST_CALL = "loop.last and m.tool_calls"
USUAL = ["<c>f</c><end>", "one<end>", "two<end>"]
HABITS = {
    "always prompts, as Command R7B": (loop(TURN + "<end>", "", after="<turn><assistant>"), USUAL),
    "always prompts, and questions have no end": (
        loop(BARE + "{{ '<end>' if m.role == 'assistant' }}", "", after="<assistant>"),
        USUAL,
    ),
    "spaces a last result otherwise, as Hermes": (
        loop(TURN + "{{ ' ' if m.role == 'tool' and not loop.last }}<end>", "<turn><assistant>"),
        USUAL,
    ),
    "spaces a last call otherwise, as Nemotron": (
        loop(TURN + f"{{{{ ' ' if {IS_LAST_CALL} }}}}<end>", "<turn><assistant>"),
        USUAL,
    ),
    "leaves out a last call, as Nemotron": (
        loop(f"{{% if not ({IS_LAST_CALL}) %}}{TURN}<end>{{% endif %}}", "<turn><assistant>"),
        USUAL,
    ),
    "has results within a turn, as Apertus": (
        loop(
            "{% if m.role == 'user' %}{{ '<end>' if not loop.first }}<user>{{ m.content }}</user>"
            "{% elif m.role == 'tool' %}[{{ m.content }}]{% else %}"
            "{{ '<bot>' if loop.previtem.role == 'user' }}{{ m.content }}" + CALLS + "{% endif %}",
            "<bot>",
        ),
        ["<c>f</c>", "one<end>", "two<end>"],
    ),
    "numbers a call once it is answered, as Apriel": (
        loop(TURN + "{{ '#' if m.tool_calls and not loop.last }}<end>", "<turn><assistant>"),
        USUAL,
    ),
    "opens its reasoning in words, as Apriel": (
        loop(
            "\n<{{ m.role }}> \n{{ m.content }}" + CALLS + "<end>", "\n<assistant> \nMy reasoning:"
        ),
        USUAL,
    ),
    "ends no turns, as GLM": (
        loop(BARE, "<assistant>"),
        ["<c>f</c><tool>", "one<user>", "two<user>"],
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_template_that(habit, write):
    template, wanted = HABITS[habit]
    rows = [AGENT, talk("q", "one", "q", "two")] + ([] if "leaves out" in habit else [AGENT[:2]])
    data = write(*({"messages": each} for each in rows), template=template)
    found = [[re.sub("[ #]", "", each) for each in targets] for targets in all_targets(data)]
    assert found == [wanted, wanted[1:], wanted[:1]][: len(rows)]
    assert not data.manifest.get("noted")


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        # As Gemma 4, which puts JSON text where its own syntax belongs.
        ("({{ a if a is string else a | join }})", "(a)"),
        ("{{ a }}", '{"a": 1}'),
    ],
)
def test_arguments_get_the_templates_own_syntax(arguments, wanted, write):
    template = chatml("{{ m.content }}" + ARGUMENTS + arguments + "{% endfor %}")
    as_text = CALLING | {"tool_calls": [{"function": FUNCTION | {"arguments": '{"a": 1}'}}]}
    data = write({"messages": [ASK, CALLING]}, {"messages": [ASK, as_text]}, template=template)
    assert all_targets(data) == [[f"f{wanted}{END}"]] * 2


CORRECTED = {
    "the end of the last answer": HABITS["ends no turns, as GLM"][0],
    "the last generation prompt": HABITS["always prompts, as Command R7B"][0],
    "tool calls": chatml(
        "{{ m.content }}" + ARGUMENTS + "{{ a if a is string else a | join }}{% endfor %}"
    ),
    "inline reasoning": chatml("{{ '<think>' if m.role == 'assistant' }}{{ m.content }}"),
    None: chatml("{{ m.content + '' }}" + ARGUMENTS + "{{ a | tojson }}{% endfor %}"),
}


@pytest.mark.parametrize("correction", CORRECTED)
def test_a_dataset_that_lacks_a_correction_is_neither_kept_nor_grown(correction, tmp_path, out):
    first, more = (write_lines(tmp_path / f"{n}.jsonl", [FINE | {"id": n}]) for n in (1, 2))
    options = {"tokenizer": byte_tokenizer(tmp_path / "t", CORRECTED[correction]), "workers": 1}
    manifest = tfshards.tokenize_chat(first, out, **options).manifest
    assert manifest["recipe"]["options"].pop("corrections") == correction  # 0.2.0 wrote none.
    (out / "manifest.json").write_text(json.dumps(manifest))
    if correction:
        with pytest.raises(tfshards.DatasetError, match=f"{correction}.*--overwrite"):
            tfshards.tokenize_chat(first, out, **options)
        with pytest.raises(tfshards.InputError, match=f"{correction}.*--overwrite"):
            tfshards.tokenize_chat(more, out, append=True, **options)
    tfshards.tokenize_chat(first, out, overwrite=bool(correction), **options)
    assert tfshards.tokenize_chat(more, out, append=True, **options).num_documents == 2


def test_a_config_that_changes_the_spaces_stops_an_append(tmp_path, out):
    first, more = (write_lines(tmp_path / f"{n}.jsonl", [FINE | {"id": n}]) for n in (1, 2))
    folder = byte_tokenizer(tmp_path / "t", tokenizer_class="LlamaTokenizer")
    tfshards.tokenize_chat(first, out, tokenizer=folder, workers=1)
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    with pytest.raises(tfshards.InputError, match=r"the tokenizer's spaces.*--overwrite"):
        tfshards.tokenize_chat(more, out, tokenizer=folder, workers=1, append=True)
