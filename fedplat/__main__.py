"""`python -m fedplat`."""

from fedplat.cli.main import main

main()
