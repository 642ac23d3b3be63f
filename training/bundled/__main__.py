"""Train the bundled networks, and print the tables of the model card."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from napari_covid_severity.model.loading import ANATOMY_DIRECTORY, BUNDLED_DIRECTORY, load_model
from napari_covid_severity.model.networks.anatomy import ShapeNetwork, ViewNetwork
from napari_covid_severity.training import hardware

from . import model_export, stages
from .evaluation.report import create_report
from .initial_weights import extract_model_files
from .sources import TrainingSources
from .views import VIEW_STEPS, train_view_network


def main(arguments: list[str] | None = None) -> None:
    """Run the command with `arguments`, by default those of the process."""
    parser = argparse.ArgumentParser(prog="python -m training.bundled", description=__doc__)
    add_argument = parser.add_argument
    add_argument("data", type=Path, help="the directory with percent/, volumes/ and the rest")
    add_argument("--model", type=Path, help="default: the package's, after a full run only")
    add_argument("--run", type=Path, default=Path("runs/bundled"), help="for checkpoints")
    add_argument("--stage", type=int, default=-1, help="index in STAGES; default: the last")
    add_argument("--steps", type=int, help="scale the stage to this many slice network steps")
    add_argument("--initial", type=Path, help="bundled/ and anatomy/ of the stage's git commit")
    add_argument("--view-network", action="store_true", help="train it too, from scratch")
    add_argument("--figures-only", action="store_true", help="evaluate the model as it is")
    options = parser.parse_args(arguments)
    directory = options.model or BUNDLED_DIRECTORY
    if not options.figures_only:
        stage = stages.STAGES[options.stage]
        full_steps = sum(stage.slice_steps.values())
        steps = options.steps or full_steps
        run_directory = options.run / f"{steps}-steps"
        if is_bundled := directory.resolve() == BUNDLED_DIRECTORY.resolve():
            directory = run_directory / "model"
        _run_stage(_scale_stage(stage, steps / full_steps), options, run_directory, directory)
        if hardware.get_rank() > 0:
            return
        if is_bundled and steps >= full_steps:
            shutil.copytree(run_directory / "anatomy", ANATOMY_DIRECTORY, dirs_exist_ok=True)
            directory = shutil.copytree(directory, BUNDLED_DIRECTORY, dirs_exist_ok=True)
        print(f"The model is in {directory}\n")
    print(create_report(load_model(directory), options.data))


def _scale_stage(stage: stages.Stage, factor: float) -> stages.Stage:
    return replace(
        stage,
        slice_steps={size: round(factor * count) for size, count in stage.slice_steps.items()},
        shape_steps=max(2, round(factor * stage.shape_steps)),
        shape_example_count=max(2, round(factor * stage.shape_example_count)),
    )


def _run_stage(
    stage: stages.Stage, options: argparse.Namespace, run_directory: Path, model_directory: Path
) -> None:
    """Write a model to `model_directory`, and anatomy networks to `run_directory / "anatomy"`."""
    initial = options.initial or extract_model_files(
        stage.initial_commit, run_directory / f"initial-{hardware.get_rank()}"
    )
    sources = TrainingSources(options.data)
    network = stages.train_slice_network(stage, sources, initial, run_directory / "slices")
    if hardware.get_rank() == 0:
        batch_count = min(60, sum(stage.slice_steps.values()))
        model_export.write_model(network, sources, model_directory, batch_count)
    hardware.synchronize_processes()
    anatomy_networks: list[ShapeNetwork | ViewNetwork] = [
        stages.train_shape_network(
            stage, sources, initial, model_directory, run_directory / "shape"
        )
    ]
    if options.view_network:
        view_steps = min(VIEW_STEPS, sum(stage.slice_steps.values()))
        anatomy_networks.append(train_view_network(sources, view_steps, run_directory / "view"))
    if hardware.get_rank() == 0:
        for anatomy_network in anatomy_networks:
            model_export.write_anatomy_network(anatomy_network, run_directory / "anatomy")


if __name__ == "__main__":
    main()
