"""Files as people save them give what a clean file gives, and what is ambiguous is refused with its place."""

import csv
import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat import InputError
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.tables import loading
from fedplat.data.tables.source import Table
from fedplat.data.views import training_rows

CLEAN = "age,dose,town,label\n61,1.5,Zürich,yes\n45,,Genève,no\n1250,-0.25,,no\n38,2.125,Zürich,yes\n"
SEMI = CLEAN.replace(",", ";").replace(".", ",")


def load(content, holdout=0.0, task="auto", name="t.csv", **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Table(path=name, **{"clients": 1} | settings).load(0, LoadOptions(task, holdout))


def test_a_table_worked_by_hand():
    data = load("x,colour,label\n1,red,b\n3,,a\n?,blue,b\n")
    assert [column.name for column in data.preprocessing.columns] == ["colour", "x"]
    assert data.pool.inputs.tolist() == [[0, 1, -1, 0], [0, 0, 1, 0], [1, 0, 0, 1]]
    assert (data.class_names, data.pool.labels.tolist()) == (["a", "b"], [1, 0, 1])


def workbook(rows, **more):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for title, own in more.items():
        book.create_sheet(title, 0).append(own)
    book.save(content := io.BytesIO())
    return content.getvalue()


FRAME = pd.read_csv(io.StringIO(CLEAN))
CELLS = [list(FRAME), *FRAME.astype(object).where(FRAME.notna(), None).to_numpy().tolist()]
SAME = {
    "decimal commas": SEMI,
    "thousands": SEMI.replace("1250", "1.250"),
    "spaced thousands": SEMI.replace("1250", "1\u00a0250"),
    "quoted thousands": CLEAN.replace("1250", '"1,250"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "utf-8-sig": CLEAN.encode("utf-8-sig"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Patients, as of May\n\nlabel\n" + CLEAN,
    "sep": "sep=;\n" + SEMI,
    "blank rows": CLEAN.replace("\n", "\n,,,\n \n"),
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("yes", '"yes" '),
    "case": CLEAN.replace("age,dose,town,label", "AGE,Dose,Town,LABEL"),
    "missing": CLEAN.replace("45,,", "45,N/A,").replace(",,no", ",NULL,no"),
    "minus": CLEAN.replace("-", "\u2212"),
    "order": FRAME.iloc[:, ::-1].to_csv(index=False),
    "parquet": FRAME.set_index(pd.Index([7, 3, 5, 9])).to_parquet(),
    "xlsx": workbook([["Patients"], [], *CELLS], notes=["read me"]),
}


@pytest.mark.parametrize("name", SAME)
def test_it_is_read_as_the_clean_file(name):
    assert load(SAME[name]).fingerprint() == load(CLEAN).fingerprint()


def test_no_header():
    body = CLEAN.partition("\n")[2]
    expected = load(CLEAN).fingerprint()
    assert [load(text, columns=list(FRAME)).fingerprint() for text in (body, CLEAN, SAME["order"])] == [expected] * 3
    assert load(SEMI.partition("\n")[2], header=False, label=4).pool.inputs.equal(load(CLEAN).pool.inputs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("45", "4S"), "t.csv, line 3, column 'age': found '4S' in a column of numbers"),
        ("title\n\n" + CLEAN.replace("1.5", "inf"), "line 4, column 'dose': found 'inf'"),
        (CLEAN.replace("45", "45%").replace("61", "61%").replace("38", "38%"), "line 2, column 'age'"),
        (CLEAN.replace("45,,", "45,"), "line 3: it has 3 cells, and the table 4"),
        (CLEAN.replace("1.5", "1,5"), "line 2: it has 5 cells"),
        (CLEAN.replace("yes", '"yes', 1), "line 2: its quotes do not pair up"),
        (CLEAN + "Total,3.375,,\n", "line 6, column 'label'.*no label"),
        (SEMI.replace("1,5", "1.5"), "line 4, column 'dose'.*another decimal mark"),
        ("x;label\n1,234;a\n2;b\n", "line 2, column 'x'.*decimal or between thousands"),
        ("x;label\n1.234;a\n2;b\n", "decimal or between thousands"),
        (CLEAN.replace("label", "lable"), "Did you mean 'lable'"),
        (CLEAN.replace("dose", "Age"), "columns 1 and 2 are both named"),
        (FRAME.to_csv(), "column 1 has values and no name"),
        ("x,label\n" + "".join(f"{n},{n / 7}\n" for n in range(30)), "Set task.kind to 'regression'"),
        ("", "is empty"),
        (b"\x89PNG\0\0\0\x0d\x01\x02\x03\x04\x05\x06", "not text"),
        (b"PK\x03\x04 cut short", "cannot be read as an .xlsx"),
        (workbook([*CELLS, ["=1+1", 1, "a", "no"]]), "cell A6: its formula has no value"),
        (workbook(CELLS, older=CELLS[0]), "Set data.sheet"),
    ],
    ids=lambda value: None if len(value) < 60 and isinstance(value, str) else "",
)
def test_it_is_refused_with_its_place(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_settings_settle_what_is_ambiguous(caplog):
    def mean(text, **settings):
        return load(text, **settings).preprocessing.columns[0].scale.mean

    assert [mean("x;label\n1,234;a\n2;b\n", decimal=mark) for mark in ",."] == pytest.approx([1.617, 618])
    assert mean("x,label\n1,a\n-9,b\n3,b\n", missing=["-9"]) == 2
    assert mean("x,label\n1,a\n9,\n3,b\n", unlabelled="drop") == 2
    assert "1 rows have no label" in caplog.text
    data = load("x,label\n1.0,0\n1,3\n2,1.0\n", categorical=["X"], classes={"well": [0], "ill v1.2": [1, 2, 3]})
    assert (data.preprocessing.columns[0].categories, data.pool.labels.tolist()) == (["1", "2"], [0, 1, 1])


def test_statistics_are_of_training_rows_alone():
    training = training_rows(10, 0.2, 0, 0)
    rows = [f"{row if row in training else 1e6},{'seen' if row in training else 'leak'},{row % 2}" for row in range(10)]
    colour, x = load("x,colour,label\n" + "\n".join(rows), holdout=0.2).preprocessing.columns
    assert (x.scale.mean, x.scale.deviation) == pytest.approx((training.mean(), training.std()))
    assert colour.categories == ["seen"]


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_folder_is_the_file_with_a_client_column(in_memory, monkeypatch):
    monkeypatch.setattr(loading, "_KEPT_BYTES", 1e9 * in_memory)
    frame = pd.DataFrame({"site": np.repeat(["s2", "s10", "NA"], 6), "x": np.arange(18) ** 2, "label": [0.5, 2] * 9})
    Path("sites").mkdir()
    for site, own in frame.groupby("site"):
        own.iloc[:, :0:-1].to_csv(f"sites/{site}.csv", index=False)
    one = load(frame.to_csv(index=False), 0.2, "regression", client_column="site", clients=50)
    many = Table(path="sites", memory_mb=None if in_memory else 0).load(0, LoadOptions("regression", 0.2))
    assert list(one.names) == list(many.names) == ["NA", "s2", "s10"]
    assert (one.preprocessing, many.pool.is_mapped) == (many.preprocessing, not in_memory)
    taken = [data.pool.take(torch.from_numpy(data.order)) for data in (one, many)]
    torch.testing.assert_close(*taken)


@pytest.mark.parametrize(
    ("other", "message"), [("x,label\nM,a\n", "numbers in .*a.csv, and words in .*b.csv"), ("y,label\n1,a\n", "'x'")]
)
def test_sites_that_disagree_are_named(other, message):
    Path("sites").mkdir()
    Path("sites/a.csv").write_text("x,label\n1,a\n0,b\n")
    Path("sites/b.csv").write_text(other)
    with pytest.raises(InputError, match=message):
        Table(path="sites").load(0)


WORDS = st.text('ab ,;"\n|é', min_size=1, max_size=5).map(lambda text: f"w{text.replace(chr(34) + ' ', 'q')}x")


@given(
    rows=st.lists(st.tuples(st.integers(-(10**9), 10**9), WORDS), min_size=2, max_size=8),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_what_csv_writes_comes_back(rows, separator, decimal, encoding):
    text = io.StringIO()
    lines = [(f"{n / 100:.2f}".replace(".", decimal), word, place % 2) for place, (n, word) in enumerate(rows)]
    csv.writer(text, delimiter=separator).writerows([("x", "word", "label"), *lines])
    word, x = (data := load(text.getvalue().encode(encoding), encoding=encoding)).preprocessing.columns
    assert [word.categories[row] for row in data.pool.inputs[:, :-1].argmax(1)] == [own for _, own in rows]
    assert x.scale.mean == pytest.approx(np.mean([n / 100 for n, _ in rows]), abs=1e-6)


@given(st.one_of(st.binary(max_size=60), st.text('x,;."\n1e- label', max_size=40).map(lambda s: f"x,label\n{s}")))
def test_anything_is_read_or_refused(content):
    try:
        assert load(content).pool.inputs.isfinite().all()
    except InputError as error:
        assert "t.csv" in str(error) or "data" in str(error)  # noqa: PT017


def test_stated_marks_and_missing_values_hold_in_every_format(caplog):
    def mean(content, **settings):
        return load(content, **settings).preprocessing.columns[0].scale.mean

    frame = pd.DataFrame({"x": [1.0, -999.0, 3.0], "label": list("abb")})
    assert [mean(content, missing=["-999"]) for content in (frame.to_parquet(), frame.to_csv(index=False))] == [2, 2]
    assert mean(workbook([["x", "label"], ["5,130", "a"], [1.125, "b"]]), decimal=",") == pytest.approx(3.1275)
    load("x,label\n1,3.1\n2,3.10\n3,a\n")
    assert "'3.1' and '3.10' count as one" in caplog.text


def test_a_frame_with_no_header_is_read_as_its_file(simulate):
    Path("d/train").mkdir(parents=True), Path("d/test").mkdir()
    for name in ("train/a", "train/b", "test/c"):
        Path(f"d/{name}.csv").write_text("".join(f"{n},{n % 3},{1 if n > 4 else -1}\n" for n in range(10)))
    run = simulate({"data": {"kind": "table", "path": "d", "header": False, "label": 3}})
    frame = pd.read_csv("d/test/c.csv", header=None)
    assert fedplat.evaluate(run, frame)["loss"] == fedplat.evaluate(run, "d/test")["loss"] == run.summary["loss"]
    with pytest.raises(InputError, match="different names"):
        fedplat.predict(run, frame.set_axis(list("aab"), axis=1))


@pytest.mark.parametrize("settings", [{"kind": "table"}, {"kind": "text", "text_column": "words"}])
@pytest.mark.parametrize(
    ("twin", "clients"), [("Orle\u0301ans", 1), ("ORL\u00c9ANS", 2), ("Orl\u00e9ans.", 2), ("\uff2frl\u00e9ans", 2)]
)
def test_two_spellings_of_a_client_are_one_or_are_warned_of(settings, twin, clients):
    rows = "".join(f"{site},some words,{row % 2}\n" for site in ("Orl\u00e9ans", twin) for row in range(6))
    Path("t.csv").write_text("site,words,label\n" + rows, "utf-8")
    model = "lstm" if "text_column" in settings else "linear"
    found = fedplat.inspect({"data": settings | {"path": "t.csv", "client_column": "site"}, "model": model})
    assert found["client_count"] == clients
    assert sum("count as different" in warning for warning in found["warnings"]) == clients - 1
