"""Build the wheel, install it without torch outside the checkout, and grade and export with it."""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from environment import ROOT, capture_output, run_command

WRITE_SCAN_CODE = (
    "import nibabel; from napari_covid_severity.scan.sample import synthetic_scan; "
    "scan = synthetic_scan(); nibabel.Nifti1Image(scan.hu, scan.affine).to_filename('chest.nii')"
)

os.environ.pop("PYTHONPATH", None)
with TemporaryDirectory() as directory:
    run_command(
        sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory
    )
    os.chdir(directory)
    os.environ["COVID_SEVERITY_HOME"] = str(Path(directory, "home"))
    run_command(sys.executable, "-m", "venv", "light")
    bin_directory = Path("light", "Scripts" if sys.platform == "win32" else "bin").absolute()
    run_command(bin_directory / "python", "-m", "pip", "install", "--quiet", *Path().glob("*.whl"))
    run_command(bin_directory / "python", "-c", WRITE_SCAN_CODE)
    options = "grade", "chest.nii", "--json", "--out", "out", "--export", "pdf"
    record = json.loads(capture_output(bin_directory / "covid-severity", *options))
    is_correct = record.get("grade") == "CT-2" and Path(record["folder"], "report.pdf").exists()
    os.chdir(ROOT)  # Windows cannot delete the working directory
print("The wheel grades." if is_correct else f"The wheel does not grade: {record}")
sys.exit(not is_correct)
