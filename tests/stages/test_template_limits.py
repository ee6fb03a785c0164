"""A chat template renders as in plain Jinja, or is stopped before it takes much memory or time."""

import jinja2.sandbox
import pytest

import tfshards
from tests.support import chat

BIG = "{% set s = 'a' * 50000 %}"
# A list that holds one text 2**40 times, and takes no memory until it is written or compared.
DOUBLED = (
    "{% set n = namespace(a=('a',), b=('a',)) %}{% for _ in range(40) %}"
    "{% set n.a = (n.a, n.a) %}{% set n.b = (n.b, n.b) %}{% endfor %}"
)
EXPRESSIONS = [
    *("'a' | center(3000000000000)", "'a'.center(3000000000000)", "'a'.zfill(3000000000000)"),
    *("'a' | center(width=3000000000000)", "['a'] | map('center', 3000000000000) | list"),
    *("'\t'.expandtabs(2000000000)", "s | replace('a', s)", "s.replace('', s)", "s.join(s)"),
    *("s | join(s)", "s.translate({97: s})", "s | replace('a', '\n') | indent(s, blank=true)"),
    *("'%3000000000000d' % 1", "'%*d' % (10**13, 1)", "'%3000000000000d' | format(1)"),
    *(
        "'{:3000000000000}'.format(1)",
        "'{:{}{}}'.format(1, 3000000, '000000')",
        "('{0}' * 999).format(s)",
    ),
    *(
        "'%3000000000000d' is odd",
        "[1] | batch(3000000000000, 0) | list",
        "[1] | slice(10**13) | list",
    ),
    *("[[1]] | tojson(indent=10**13)", "1 | round(-10**13)", "(1).to_bytes(10**13, 'big')"),
    *("[s] * 9999", "s.strip(s)", "s | wordwrap(1)", "strftime_now(s)", "s ~ s ~ s", "s + s + s"),
    *("('f' * 9999) | int(base=16)", "n.a", "n", "n.a | tojson", "n.a ~ ''", "n.a == n.b"),
    *("n.a in [n.b]", "n.a is eq(n.b)", "{n.a: 1}", "{}[n.a]", "{}.get(n.a)", "'%s' % [n.a]"),
    *("{1: n.a}.items() - 'a'", "raise_exception(n.a)", "[n.a, n.b] | sort"),
]
BODIES = [
    *("{% set t = s | upper %}", "{% set t = s.upper() %}", "{% set t = s[1:] %}"),
    *("{% set t = s + 'a' %}", "{{ 'b' in s }}", "{% set t %}{{ s }}{{ s }}{% endset %}"),
    *("{% filter upper %}{{ s }}{% endfilter %}", "{% if a %}{% endif %}" * 999),
]
TEMPLATES = [
    *(f"{{{{ {each} }}}}" for each in EXPRESSIONS),
    *(f"{{% for _ in range(999) %}}{body}{{% endfor %}}" for body in BODIES),
    "{% set t %}{% for _ in range(999) %}{{ s }}{% endfor %}{% endset %}",
    "{% macro f() %}{% for _ in range(999) %}{{ s }}{% endfor %}{% endmacro %}{% set t = f() %}",
    "{% for a in [s] if a == s recursive %}{{ loop(a) }}{% endfor %}",
]


@pytest.fixture
def write(tmp_path, out):
    def write(template, messages):
        path = chat.write_lines(tmp_path / "a.jsonl", [{"messages": messages}])
        tokenizer = chat.byte_tokenizer(tmp_path / "tokenizer", template)
        options = {"tokenizer": tokenizer, "train_on": "all", "workers": 1, "overwrite": True}
        return tfshards.tokenize_chat(path, out, **options)

    return write


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda each: each[:70])
def test_a_template_is_stopped_early(template, write, monkeypatch):
    monkeypatch.setattr("tfshards._stages.chat.costs.MAX_CHARACTERS", 120_000)
    monkeypatch.setattr("tfshards._stages.chat.sandbox.MAX_BYTES", 10_000_000)
    monkeypatch.setattr("tfshards._stages.chat.sandbox.MAX_STEPS", 5000)
    # A result of terabytes that was not refused beforehand would run out of memory instead.
    with pytest.raises(tfshards.InputError, match=r"over [\d,]+ \w+ for one conversation"):
        write(BIG + DOUBLED + template + chat.CHATML, chat.talk("a", "b"))


def test_a_template_renders_as_in_plain_jinja(write):
    template = (
        "{% macro f(a, b=2) %}[{{ a }}{{ b }}{{ caller() if caller }}]{% endmacro %}"
        "{% set n = namespace(seen=[], text='') %}{% for m in messages if m.role != 'x' %}"
        "{% set n.seen = n.seen + [m.role] %}{% set n.text = n.text ~ loop.index ~ m.lacks %}"
        "{{ loop.cycle('a', 'b') }}{{ loop.length - 1 }}{{ m == messages[-1] }}"
        "{{ m.get('name', 10**12) }}{{ m.content.strip().split(' ')[1:] | join('-') }}{% endfor %}"
        "{% set a, b = n.seen %}{{ f(*[a], **{'b': b}) }}{% call f(1) %}c{% endcall %}{{ n.text }}"
        "{% set t | upper %}{{ '%5s %.2f%%' % ('a', 1) }}{{ '{:>{}}'.format('b', 4) }}{% endset %}"
        "{{ t | center(30) }}{{ messages | selectattr('role', 'eq', 'user') | list }}"
        "{{ ', '.join(messages | map(attribute='role')) }}{{ 1 < 2 < 3 }}{{ 7 % 2 }}{{ n.lacks }}"
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
        "{% autoescape true %}{{ a ~ '<' ~ ('>' | safe) }}{% endautoescape %}"
        "{{ 'user' in messages | map(attribute='role') }}{{ [[1], [2]] | sum(start=[]) }}"
    ) + chat.CHATML
    messages = chat.talk(" one two three ", "four five")
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert chat.targets_of(write(template, messages)) == [
        plain.from_string(template).render(messages=messages)
    ]
