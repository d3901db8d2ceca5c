from contextlib import closing

import pytest

from fedplat.core.run_format import TASK_COLUMNS, Outcome, RoundRecord, TaskRecord
from fedplat.server.writer import RecordWriter


@pytest.mark.parametrize(
    ("text", "cell"),
    [("phone", "phone"), ("=1+1", "'=1+1"), ('a,"b"', '"a,""b"""'), ("a\rb", '"a\rb"'), ("a\r\n", '"a\r\n"')],
)
def test_the_bytes_of_a_row(tmp_path, text, cell):
    values = dict.fromkeys(TASK_COLUMNS) | {"round": 1, "client": 2, "device": text, "outcome": Outcome.LATE}
    values |= {"samples": 12345678, "epochs": 1.0, "loss": -1 / 3, "cause": text}
    record = RoundRecord(**dict.fromkeys(RoundRecord.__dataclass_fields__))
    with closing(RecordWriter(tmp_path, 0)) as writer:
        writer.append(record, [TaskRecord(**values)])
    empty = "," * (TASK_COLUMNS.index("loss") - TASK_COLUMNS.index("epochs"))
    expected = f"{','.join(TASK_COLUMNS)}\n1,2,{cell},late,12345678,,,1{empty}-0.3333333,{cell},,,,\n"
    assert (tmp_path / "tasks.csv").read_bytes() == expected.encode()
