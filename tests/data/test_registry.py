import subprocess
import sys


def test_the_settings_of_data_import_no_heavy_library():
    script = "import sys, fedplat.data.registry, fedplat.data.attacks; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "pandas", "pyarrow", "PIL", "sklearn"} & set(imported)
