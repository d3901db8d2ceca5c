from pathlib import Path

import pytest

from fedplat import InputError
from fedplat.core import usercode


def test_a_file_runs_once_until_it_is_edited():
    Path("mine.py").write_text("values = [1]")
    assert usercode.load("mine.py:values") is usercode.load("mine.py:values")
    Path("mine.py").write_text("values = [2]")
    assert usercode.load("mine.py:values") == [2]


def test_a_file_that_fails_is_named_with_its_line():
    Path("mine.py").write_text("\nvalue = 1 / 0")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*mine\.py, line 2"):
        usercode.load("mine.py:value")


def test_a_function_gets_only_the_offers_that_it_takes():
    assert usercode.call(lambda seed, size: (seed, size), {"seed": 1, "size": 2, "clients": 3}, {"size": 4}) == (1, 4)
