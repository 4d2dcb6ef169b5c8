"""Fills the docs' tables of config keys from the schema. `make format` runs it."""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

from rlrollout.config import backend, control, environments, scaling, schema

SECTIONS = {**vars(backend), **vars(control), **vars(environments), **vars(scaling), **vars(schema)}
TABLE = re.compile(r"(<!-- keys of (\w+): (.*?) -->\n)(?:\|.*\n)*")


def descriptions(section):
    """The string that follows each key in its class."""
    body = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0].body
    return {
        key.target.id: " ".join(text.value.value.split()).removesuffix(".")
        for key, text in pairwise(body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def row(name, field, text):
    shown = yaml.safe_dump([field.default], default_flow_style=True, width=999)[1:-2] if not field.is_required() else ""
    if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
        text = f"{', '.join(f'`{choice}`' for choice in choices[:-1])} or `{choices[-1]}`. {text}"
    return f"| `{name}` | {shown} | {text} |\n"


def filled(page):
    def table(match):
        section = SECTIONS[match[2]]
        rows = (row(name, section.model_fields[name], text) for name, text in descriptions(section).items())
        return f"{match[1]}| {match[3]} | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"

    return TABLE.sub(table, page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(filled(path.read_text()))
