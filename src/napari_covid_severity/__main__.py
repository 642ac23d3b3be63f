"""`python -m napari_covid_severity` is `covid-severity`, for launchers such as torchrun."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
