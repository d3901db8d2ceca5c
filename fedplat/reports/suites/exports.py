"""Tables as CSV, Markdown and LaTeX. In each, a user's text stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedplat.core.text import as_cell
from fedplat.reports.tables import TextTable

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # A row that begins with one of these would continue the line break before it.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text).writerows(
        [as_cell(value) if isinstance(value, str) else value for value in line] for line in lines
    )
    return text.getvalue()


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def markdown_text(text: str) -> str:
    """A dot or a colon is escaped only where it would make a link."""
    return re.sub(r"[\\`*_\[\]<>|&~#$!@]|:(?=//)|(?<=www)\.", lambda sign: f"\\{sign[0]}", _one_line(text))


def as_markdown(table: TextTable) -> str:
    rule = ["---" if place < table.names else "--:" for place in range(len(table.columns))]
    head, *body = ([markdown_text(cell) for cell in row] for row in (table.columns, *table.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body)) + f"\n{markdown_text(table.note)}\n"


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(letter, letter) for letter in _one_line(text)))


def as_latex(table: TextTable) -> str:
    """A tabular for the package booktabs, with the note as a macro for the caption."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (table.columns, *table.rows))
    alignment = "l" * table.names + "r" * (len(table.columns) - table.names)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\gdef\fedplatnote{{{latex_text(table.note)}}}"]
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
