"""`python -m training RECIPE ...` is `covid-severity train RECIPE ...`."""

import sys

from napari_covid_severity.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
