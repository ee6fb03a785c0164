"""What MkDocs generates for the manual: the home page, and the references from the docstrings."""

import importlib
import inspect
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import tfshards
from tfshards._cli.commands import GROUPS
from tfshards._cli.main import help_of

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Makes the README the home page. A link to what lies outside the manual becomes its text."""
    text = re.sub(r"\[([^]]*)\]\((?!docs/)[^)]*\)", r"\1", (ROOT / "README.md").read_text())
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("<!-- commands -->", "\n\n".join(_helps()))
    return re.sub(r"<!-- names of ([\w.]+) -->", lambda match: _entries(match[1]), markdown)


def _helps():
    for job, commands in GROUPS.items():
        yield f"## {job}"
        yield from (f"### {each.name}\n\n```text\n{help_of(each)}\n```" for each in commands)


def _entries(module):
    names = set(importlib.import_module(module).__all__) - {"memory"}
    listed_in = module.replace(".memory", "._memory")
    return "\n\n".join(
        f"::: {listed_in}.{name}\n    options: {{heading: {module}.{name}, toc_label: {name}}}"
        for name in sorted(names, key=str.swapcase)
    )


class SharedOptions(griffe.Extension):
    """Shows a writing function as `help` does, with its `**options` spelled out."""

    def on_function_instance(self, *, func, **_):
        if not any(each.callable_path.endswith("signatures.takes") for each in func.decorators):
            return
        function = getattr(tfshards, func.name)
        func.docstring.value = inspect.getdoc(function)
        del func.parameters["options"]
        for name, each in inspect.signature(function).parameters.items():
            if name not in func.parameters:
                about = {"annotation": inspect.formatannotation(each.annotation)}
                about |= {"default": repr(each.default), "kind": griffe.ParameterKind.keyword_only}
                func.parameters.add(griffe.Parameter(name, **about))
