"""Text is UTF-8 or what data.encoding says, and is never guessed."""

import json
from pathlib import Path

import pytest

import fedplat

TABLE = "age,outcome\n" + "".join(f"{20 + row},{'нет' if row % 2 else 'да'}\n" for row in range(40))
LEAF = json.dumps({"user_data": {"Ёж": {"x": [[0.0], [1.0]], "y": ["да", "нет"]}}}, ensure_ascii=False, indent=0)
KINDS = {
    "table": ("visits.csv", TABLE, {"label": "outcome", "clients": 2}),
    "text": ("notes.txt", TABLE, {"length": 8, "clients": 2}),
    "text table": ("notes.csv", TABLE, {"length": 8, "clients": 2, "text_column": "outcome"}),
    "leaf": ("users.json", LEAF, {}),
}


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("kind", KINDS)
def test_another_encoding_is_refused_until_it_is_named(kind, encoding):
    name, text, settings = KINDS[kind]
    data = {"kind": kind.split()[0], "path": name} | settings
    Path(name).write_text(text, encoding="utf-8-sig")
    expected = fedplat.inspect({"data": data})
    Path(name).write_text(text, encoding=encoding)
    line = 1 if "16" in encoding else 3 if kind == "leaf" else 2
    with pytest.raises(fedplat.InputError, match=rf"{name}, line {line}: .*data\.encoding"):
        fedplat.inspect({"data": data})
    assert fedplat.inspect({"data": data | {"encoding": encoding}}) == expected


def test_each_file_of_a_folder_may_have_its_own_and_the_run_keeps_them(simulate):
    Path("sites").mkdir()
    Path("sites/a.csv").write_text(TABLE, encoding="utf-8")
    Path("sites/b.csv").write_text(TABLE, encoding="cp1251")
    run = simulate({"data": {"kind": "table", "path": "sites", "label": "outcome", "encoding": {"b.csv": "cp1251"}}})
    assert list(fedplat.evaluate(run, "sites")["confusion"]) == ["да", "нет"]
    assert fedplat.simulate(out=run.path, resume=True, overrides={"rounds": 4}).summary["rounds"] == 4


def test_a_file_with_no_such_setting_is_to_be_saved_as_utf_8():
    Path("experiment.toml").write_text("rounds = 2\n# Größe\n", encoding="cp1252")
    with pytest.raises(fedplat.InputError, match=r"line 2: .* Save the file as UTF-8\.$"):
        fedplat.simulate("experiment.toml")
