"""Time follow-up comparison, and measure its accuracy for docs/priors.md.

For the accuracy, pass complete COVID-19 scans of different patients:
python -m benchmarks.priors SCAN...
"""

import sys
from itertools import combinations
from pathlib import Path

import numpy as np

from napari_covid_severity import FollowUp, analyse, read_scan
from napari_covid_severity.export.followup import write_follow_up
from napari_covid_severity.followup.change import VOLUME_KEYS, ChangeMap, PointTransform
from napari_covid_severity.followup.downsampling import DownsampledVolume
from napari_covid_severity.followup.registration import register_volumes
from napari_covid_severity.results.result import Result
from tests.followup.simulation import (
    simulate_deeper_inspiration,
    simulate_progression,
    simulate_scaling,
)

from .timing import Cases, print_table


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Compare `result` with a simulated follow-up, writing reports to `work_directory`."""
    from napari_covid_severity.viewer.priors.linked_view import LinkedView

    follow_up_result = analyse(simulate_deeper_inspiration(result.scan))
    follow_up, size = FollowUp([result, follow_up_result]), np.array([900, 750])
    view = LinkedView(
        follow_up_result.scan, np.array(follow_up_result.scan.hu.shape) // 2, (-1350, 150)
    )
    view.set_follow_up(follow_up)

    def render_next_slice() -> object:
        view.step_slices(1, 1)
        return [view.render_slice(side, size) for side in (0, 1)]

    return {
        "register and map the change": lambda: ChangeMap(result, follow_up_result),
        "FollowUp, with its regions": lambda: FollowUp([result, follow_up_result]),
        "follow-up report": lambda: write_follow_up(follow_up, work_directory),
        "a slice step's two images, 900 x 750": render_next_slice,
    }


def main(paths: list[str]) -> None:
    """Print the false and true change on simulated follow-ups of the scans at `paths`."""
    false_change_rows, true_change_rows, volumes = [], [], []
    for path in paths:
        name, first = Path(path).name.split("_")[0], analyse(read_scan(path, lung_window=True))
        volumes.append(DownsampledVolume(first))
        for simulate in (simulate_scaling, simulate_deeper_inspiration):
            second = analyse(simulate(first.scan))
            false_change_rows.append(
                [name, simulate.__name__.replace("_", " "), *_measure_false_change(first, second)]
            )
        true_change_rows += [[name, *row] for row in _measure_true_change(first, second)]
    print_table(
        ("Scan", "Deformation", "Unregistered", "Registered", "As reported", "Vessel correlation"),
        false_change_rows,
    )
    print_table(
        ("Scan", "Synthetic lesion", "mL", "Masks grew", "New", "Resolved, reversed"),
        true_change_rows,
    )
    qualities = [register_volumes(*pair)[1] for pair in combinations(volumes, 2)]
    print_table(
        ("Different patients: vessel correlation", "Failure"),
        [(quality.vessel_likeness, quality.failure) for quality in qualities],
    )


def _measure_false_change(first: Result, second: Result) -> list[object]:
    """Return the new and resolved volumes as percents of the persistent volume."""
    follow_up, before, after = (
        FollowUp([first, second]),
        DownsampledVolume(first),
        DownsampledVolume(second),
    )
    registration, shift = follow_up.map.registration, before.centre - after.centre

    def compare_masks(to_first: PointTransform, to_last: PointTransform) -> tuple[float, ...]:
        new, persistent = _split_lesion_volume(after, before, to_first)
        return new, _split_lesion_volume(before, after, to_last)[0], persistent

    volumes = (
        compare_masks(lambda points: points + shift, lambda points: points - shift),
        compare_masks(registration.map_to_first, registration.map_to_last),
        [follow_up.volume(key) or 0 for key in VOLUME_KEYS],
    )
    cells = (
        f"{new / persistent:.0%}, {resolved / persistent:.0%}" if persistent else "none"
        for new, resolved, persistent in volumes
    )
    return [*cells, follow_up.map.quality.vessel_likeness]


def _split_lesion_volume(
    source: DownsampledVolume, target: DownsampledVolume, to_target: PointTransform
) -> tuple[float, float]:
    """Return the lesion volumes of `source` outside and inside the lesions of `target`."""
    is_lesion = source.lesion > 0
    is_shared = target.sample(target.lesion, to_target(source.get_coordinates(is_lesion))) > 0.5
    volumes = source.lesion[is_lesion] * source.spacing.prod()
    return volumes[~is_shared].sum(), volumes[is_shared].sum()


def _measure_true_change(first: Result, second: Result) -> list[list[str]]:
    scan, synthetic_labels = simulate_progression(second)
    progressed = analyse(scan)
    forward, backward, rows = FollowUp([first, progressed]), FollowUp([progressed, first]), []
    assert progressed.voxel_ml and progressed.involvement_ml and second.involvement_ml
    for label, shape in enumerate(("rim", "ball"), start=1):
        side = ("right", "left")[second.lungs[synthetic_labels == label][0] - 1]
        volumes = (
            np.count_nonzero(synthetic_labels == label) * progressed.voxel_ml,
            progressed.involvement_ml[side] - second.involvement_ml[side],
            forward.volume("new_ml", side),
            backward.volume("resolved_ml", side),
        )
        rows.append([shape, *("none" if ml is None else f"{ml:.0f}" for ml in volumes)])
    return rows


if __name__ == "__main__":
    main(sys.argv[1:])
