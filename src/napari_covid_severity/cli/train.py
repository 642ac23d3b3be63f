"""`covid-severity train`."""

import argparse
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from . import train_options as shared
from .options import Subparsers
from .train_options import parse_positive_int

MCS_NET_ENCODERS = (
    "resnet18",
    "resnet50",
    "resnet101",
    "darknet19",
    "darknet53",
    "densenet201",
    "vgg19",
    "inceptionv3",
    "squeezenet",
    "googlenet",
    "xception",
)
UNET_ENCODERS = ("resnet18", "densenet121", "inceptionv3", "xception", "mobilenetv2")
STAGING_CLASSIFIERS = ("linear-svm", "cubic-svm", "knn", "lda", "adaboost", "modified-inception")
_FEATURE_SETS = ("deep", "fused")
_REPORT_MODULES = ("torch", "matplotlib", "sklearn")


def register_command(commands: Subparsers) -> None:
    """Add `train` and its recipes to `commands`."""
    group = commands.add_parser("train", help="train and evaluate on your own scans")
    recipes = group.add_subparsers(title="recipes", required=True, metavar="RECIPE")

    def add_recipe(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        parser = recipes.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run_command, command=name, module=module, needs=_REPORT_MODULES)
        parser.set_defaults(use_readings=False)
        return parser

    data = add_recipe("data", ".data.preview", "show how data is read and split, without training")
    shared.add_split_options(data)
    shared.add_classes_option(data)
    shared.add_readings_option(data)
    data.set_defaults(needs=())

    mcs = add_recipe("mcs-net", ".mcs_net.recipe", "train McS-Net; several values make a study")
    mcs.set_defaults(needs=(*_REPORT_MODULES, "imblearn"))
    shared.add_run_options(mcs)
    shared.add_pair_options(mcs, learning_rate=1e-4)
    shared.add_weights_option(mcs)
    mcs.add_argument("--encoder", nargs="+", default=["resnet18"], choices=MCS_NET_ENCODERS)
    mcs.add_argument(
        "--shots", nargs="+", type=parse_positive_int, default=[15], metavar="P", help="(15)"
    )
    mcs.add_argument("--trials", type=parse_positive_int, default=1, metavar="N", help="(1)")
    mcs.add_argument("--margin", type=float, default=2.0, metavar="M", help="of the loss (2)")

    tune = add_recipe(
        "fine-tune", ".fine_tune.recipe", "fit a model to your labels and corrections"
    )
    tune.set_defaults(needs=(*_REPORT_MODULES, "onnx", "onnxscript", "imblearn"))
    shared.add_run_options(tune)
    shared.add_pair_options(tune, learning_rate=1e-3)
    tune.add_argument(
        "--shots", type=parse_positive_int, default=50, metavar="P", help="at most (50)"
    )
    shared.add_readings_option(tune)
    tune.add_argument(
        "--steps",
        type=parse_positive_int,
        default=600,
        metavar="N",
        help="on corrections, at most (600)",
    )

    unet = add_recipe("unet", ".unet.recipe", "train the E2.5D U-Net on volumes with masks")
    shared.add_run_options(unet)
    shared.add_weights_option(unet)
    unet.add_argument("--encoder", default="resnet18", choices=UNET_ENCODERS)
    unet.add_argument(
        "--steps", type=parse_positive_int, default=10000, metavar="N", help="at most (10000)"
    )
    unet.add_argument(
        "--size", type=int, default=128, choices=range(96, 513, 32), metavar="PX", help="(128)"
    )

    staging = add_recipe("staging", ".staging.recipe", "compare the six staging classifiers")
    staging.set_defaults(needs=(*_REPORT_MODULES, "onnx", "onnxscript", "skl2onnx", "imblearn"))
    shared.add_run_options(staging, validation_fraction=0)
    staging.add_argument("--densenet", type=Path, metavar="FOLDER", help="default: from the hub")
    for option, choices in (("--classifier", STAGING_CLASSIFIERS), ("--features", _FEATURE_SETS)):
        staging.add_argument(
            option, nargs="+", default=list(choices), choices=choices, help="(all)"
        )
    staging.add_argument(
        "--cases-per-patient",
        type=parse_positive_int,
        metavar="N",
        help="to train on, at most (all)",
    )
    staging.add_argument(
        "--fine-tune",
        type=parse_positive_int,
        metavar="STEPS",
        help="train DenseNet201 on augmented CT first",
    )
    staging.add_argument(
        "--bundle", action="store_true", help="also put the best classifier in the package"
    )

    evaluate = add_recipe("evaluate", ".evaluate", "score a model's slice grades, or its masks")
    shared.add_data_options(evaluate)
    evaluate.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    evaluate.add_argument("--model", type=Path, metavar="FOLDER", help="(the bundled one)")
    evaluate.add_argument("--support-set", type=Path, metavar="PATH")
    evaluate.add_argument(
        "--other-patients",
        action="store_true",
        help="names shared with the model's training data belong to other people",
    )


def run_command(options: argparse.Namespace) -> int:
    """Check the dependencies of the recipe that `options` name, run it, and return 0."""
    from ..errors import UserError

    # Checked now, since some are first imported after hours of training.
    if missing := [name for name in options.needs if find_spec(name) is None]:
        raise UserError(
            f"This recipe needs {', '.join(missing)}. Install the training extra: in the plugin's "
            'clone, pip install ".[training]"'
        )
    import_module(options.module, "napari_covid_severity.training").run_command(options)
    return 0
