"""Background measurement of the active scan's regions and lobes."""

from collections.abc import Callable

from psygnal import Signal
from superqt.utils import qthrottled

from ...measurement.regions import Regions, measure_regions
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner

_THROTTLE_MS = 150  # brush strokes arrive faster than the regions are worth measuring


class RegionMonitor:
    """Measures the regions whenever their inputs change, and draws the lobes.

    Args:
        display: Supplies the result and the overlays.
        tasks: Runs the measurement.

    Attributes:
        regions: May lag behind an edit, but never belongs to another scan.
    """

    changed = Signal()

    def __init__(self, display: ResultDisplay, tasks: TaskRunner) -> None:
        self.regions: Regions | None = None
        self._display, self._tasks = display, tasks
        self._session: ScanSession | None = None
        self._inputs: tuple[object, ...] = ()
        self._pending_task: Callable[[], Regions] | None = None
        self._is_running = False
        self._throttled_start = qthrottled(self._start_pending, _THROTTLE_MS, leading=False)
        display.changed.connect(self._sync)

    @property
    def is_current(self) -> bool:
        """Whether no measurement is pending or running."""
        return not (self._pending_task or self._is_running)

    def _sync(self) -> None:
        session, result = self._display.session, self._display.finished_result
        if session is not self._session or not result:
            self._session, self._inputs, self._pending_task = session, (), None
            self._set_regions(None)
        if session and result and not session.is_running:
            lobe_mask, annotations = session.lobe_mask, result.opinion
            inputs = result.predictions.revision, annotations.grade, annotations.clicks, lobe_mask
            if inputs != self._inputs:
                self._inputs = inputs
                self._pending_task = lambda: measure_regions(result, lobe_mask)
                self._throttled_start()
        self._set_regions(self.regions)  # the overlays may be new

    def _start_pending(self) -> None:
        if self._is_running or not self._pending_task or self._tasks.is_closed:
            return
        task, self._pending_task, self._is_running = self._pending_task, None, True
        session = self._session

        def on_result(regions: Regions) -> None:
            if session is self._session and self._inputs:
                self._set_regions(regions)

        self._tasks.run(task, on_result, on_finished=self._on_finished)

    def _on_finished(self) -> None:
        self._is_running = False
        self._start_pending()

    def _set_regions(self, regions: Regions | None) -> None:
        previous, self.regions = self.regions, regions
        if self._display.overlays:
            self._display.overlays.draw_lobes(regions)
        if regions is not previous:
            self.changed.emit()
