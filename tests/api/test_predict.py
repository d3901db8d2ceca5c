from pathlib import Path

import pandas as pd
import pytest

import fedplat


def test_an_error_in_a_frame_names_no_temporary_file(simulate):
    Path("t.csv").write_text("x,label\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(60)))
    run = simulate({"data": {"kind": "table", "path": "t.csv", "clients": 2}})
    with pytest.raises(fedplat.InputError, match=r"^the frame has no column 'x'"):
        fedplat.predict(run, pd.DataFrame({"y": [1.0]}))
