"""A title or a comment above a table is skipped, and a row of data never is."""

from pathlib import Path

import pytest

import fedplat
from tests.helpers import weight_gap

ROWS = "".join(f"{20 + row}, {'clerk' if row % 3 else 'smith'}, {'high' if row % 2 else 'low'}\n" for row in range(40))
NAMED, NUMBERED = {"columns": ["age", "trade", "pay"], "label": "pay"}, {"header": False, "label": 3}


def trained(simulate, text, form):
    Path("people.csv").write_text(text)
    return simulate({"rounds": 1, "data": {"kind": "table", "path": "people.csv", "clients": 2} | form})


@pytest.mark.parametrize("form", [NAMED, NUMBERED], ids=["named", "numbered"])
@pytest.mark.parametrize(
    "above",
    [
        "|1x3 Cross validator",
        "# made in May, by hand",
        "# a, b, c",
        "%a, b, c, d, e",
        "// one\n// two",
        "Adult data,,",
        "Adult",
        "Adult data, 1994 census",
        '# Source: "Adult" (1996), with thanks',
        "#site=3,year=2020,v=1",
        "# note\n" * 150,
    ],
    ids=lambda above: above[:20],
)
def test_a_comment_above_a_table_with_no_header_is_skipped(simulate, form, above):
    assert weight_gap(trained(simulate, f"{above}\n{ROWS}", form), trained(simulate, ROWS, form)) == 0


def test_a_header_may_be_a_comment(simulate):
    assert weight_gap(trained(simulate, f"# age,trade,pay\n{ROWS}", NAMED), trained(simulate, ROWS, NAMED)) == 0


def test_a_first_row_that_is_data_is_never_skipped(simulate):
    assert trained(simulate, f"#N/A, clerk, low\n{ROWS}", NAMED).setup["samples"] == 33
    with pytest.raises(fedplat.InputError, match="line 1: it has 2 cells"):
        trained(simulate, f"19, clerk\n{ROWS}", NAMED)
