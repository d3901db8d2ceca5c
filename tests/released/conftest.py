import tarfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name[:-7])
def released(request, _own_folder):
    """Unpacks what a release stored into the test's folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
