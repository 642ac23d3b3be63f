"""The severity dock widget, which composes every panel from the controller's parts."""

from functools import partial

import napari
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QFrame, QMainWindow, QScrollArea, QSizePolicy, QTabWidget, QWidget

from .controller import ViewerController
from .editing.mask_tools_panel import MaskToolsPanel
from .editing.undo_panel import UndoPanel
from .layouts import READING, THREE_PLANES, LayoutManager
from .pacs.menu import PacsMenu
from .planes.large_plane import LargePlane, find_canvas
from .planes.navigator import PAGING_KEYS
from .planes.profile_plot import ProfilePlot
from .planes.small_plane import SmallPlane
from .planes.toolbar import Toolbar
from .priors.comparison import PriorComparison
from .priors.priors_panel import show_priors_window
from .report.cohort_panel import CohortPanel
from .report.editor import ReportEditor
from .report.export_panel import ExportPanel
from .report.exporter import ResultExporter
from .report.regions_panel import RegionsPanel
from .report.report_panel import ReportPanel
from .report.scan_panel import ScanPanel
from .session.open_panel import OpenPanel
from .shortcuts import WindowShortcuts
from .support_set.cam_renderer import CamRenderer
from .support_set.explanation_panel import ExplanationPanel
from .support_set.gallery import Gallery, GalleryModel
from .support_set.review_panel import ReviewPanel
from .support_set.settings_panel import SettingsPanel
from .support_set.slice_panel import SlicePanel
from .support_set.support_set_panel import SupportSetPanel
from .widgets.controls import Action, Panel, get_native
from .widgets.docks import find_ancestor
from .worklist.grader import WorklistGrader
from .worklist.model import WorklistModel
from .worklist.navigator import WorklistNavigator
from .worklist.sync import WorklistSync
from .worklist.worklist_panel import WorklistPanel

_CONTROLS_WIDTH_PX = 340
_OVERLAY_KEYS = {
    "H": ("heat",),
    "J": ("lesions",),
    "K": ("lungs",),
    "Shift+K": ("lobes",),
    "Q": ("heat", "lesions", "lungs", "effusion", "lobes", "grades"),
}


class SeverityWidget(Panel):
    """Grades every CT layer of a viewer, including those added later.

    This is the only class that holds the whole controller. Each panel gets the parts it uses.

    Args:
        napari_viewer: The viewer, which napari injects by this parameter name.
    """

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        self.controller = controller = ViewerController(napari_viewer)
        self.layouts = LayoutManager(controller.crosshair)
        self.large_plane: LargePlane | None = None  # created once the widget is docked
        self._create_open_panel()
        self._create_report_panels()
        self._create_support_set_panels()
        planes_column, self._controls = self._create_planes_column(), self._create_controls_column()
        super().__init__(horizontal=True)
        self.add_widgets(planes_column, stretch=1)
        self.add_widgets(self._controls)
        self._dock_filter = _DockEventFilter(self)
        get_native(self).destroyed.connect(controller.close)
        self.layouts.changed.connect(self.refresh_tabs)
        controller.tasks.message_posted.connect(self._show_message)
        controller.display.redraw()

    def _create_open_panel(self) -> None:
        controller, display, tasks = self.controller, self.controller.display, self.controller.tasks
        sessions, loader = controller.session_manager, controller.loader
        model = WorklistModel(tasks)
        self._worklist_sync = WorklistSync(model, display, sessions, tasks)
        grader = WorklistGrader(model, display, sessions, loader, controller.model_selection, tasks)
        navigator = WorklistNavigator(model, grader, sessions, loader, tasks)
        self.pacs_menu = PacsMenu(display, sessions, model, navigator, tasks)
        worklist_panel = WorklistPanel(model, grader, navigator, self.pacs_menu.show_search)
        loader.scans_listed.connect(worklist_panel.add_scans)
        self.open_panel = OpenPanel(
            display, sessions, loader, worklist_panel, self.pacs_menu.button
        )

    def _create_report_panels(self) -> None:
        controller, display, tasks = self.controller, self.controller.display, self.controller.tasks
        mask_tools_panel = MaskToolsPanel(controller.mask_tools, controller.crosshair)
        self.scan_panel = ScanPanel(display, controller.navigator, tasks, mask_tools_panel)
        undo_panel = UndoPanel(controller.undo_controller)
        self.regions_panel = RegionsPanel(
            display, controller.region_monitor, controller.fissure_tool, undo_panel
        )
        editor = ReportEditor(display, controller.crosshair, tasks)
        exporter = ResultExporter(display, tasks)
        report_panel = ReportPanel(editor, exporter, controller.crosshair, tasks)
        cohort_panel = CohortPanel(controller.model_selection, controller.support_sets, tasks)
        self.export_panel = ExportPanel(
            exporter, editor, report_panel, cohort_panel, self._show_priors
        )

    def _create_support_set_panels(self) -> None:
        controller, display, tasks = self.controller, self.controller.display, self.controller.tasks
        crosshair, support_sets = controller.crosshair, controller.support_sets
        model_selection, sessions = controller.model_selection, controller.session_manager

        def create_gallery(thumbnail_size: int = 56) -> Gallery:
            model = GalleryModel(sessions, model_selection, support_sets, tasks, thumbnail_size)
            return Gallery(model, display.go_to_example)

        undo_panel = UndoPanel(controller.undo_controller)
        self.slice_panel = SlicePanel(
            display, crosshair, support_sets, controller.labeller, controller.navigator, undo_panel
        )
        renderer = CamRenderer(display, crosshair, tasks)
        self.explanation_panel = ExplanationPanel(
            display, crosshair, support_sets, renderer, create_gallery()
        )
        self.review_panel = ReviewPanel(display, crosshair)
        settings_panel = SettingsPanel(display, model_selection, support_sets, tasks)
        undo_panel = UndoPanel(controller.undo_controller)
        self.support_set_panel = SupportSetPanel(
            support_sets, tasks, settings_panel, undo_panel, create_gallery
        )
        display.changed.connect(self.support_set_panel.gallery.redraw)

    def _create_planes_column(self) -> Panel:
        controller = self.controller
        display, crosshair = controller.display, controller.crosshair
        tools = controller.measurement_tool, controller.fissure_tool
        self.toolbar = Toolbar(
            display, crosshair, controller.navigator, self.layouts, tools[0], controller.volume_view
        )
        self.small_planes = [SmallPlane(display, crosshair, *tools, index) for index in range(2)]
        self._create_large_plane = partial(LargePlane, display, crosshair, *tools, self.layouts)
        self.profile_plot = ProfilePlot(display, crosshair)
        self._planes, column = Panel(), Panel(self.toolbar)
        self._planes.add_widgets(*self.small_planes, stretch=1)
        column.add_widgets(self._planes, stretch=3)
        column.add_widgets(self.profile_plot, stretch=1)
        # Otherwise napari appends a spacer, which grows with each dock opened earlier.
        get_native(column).setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        return column

    def _create_controls_column(self) -> Panel:
        separator = QFrame()
        separator.setFixedHeight(1)
        separator.setStyleSheet("background: gray")
        read_page, results_page = Panel(self.scan_panel, separator, self.slice_panel), Panel()
        read_page.add_widgets(QWidget(), stretch=1)
        results_page.add_widgets(self.regions_panel, stretch=1)
        results_page.add_widgets(self.export_panel)
        self.tabs = QTabWidget()
        self.tabs.setStyleSheet("QTabBar::tab { min-width: 0; padding: 3px 3px }")
        self._pages = {
            "Read": read_page,
            "Explanation": self.explanation_panel,
            "Review": self.review_panel,
            "Support set": self.support_set_panel,
            "Results": results_page,
        }
        for title, page in self._pages.items():
            page.margins = (4, 4, 4, 4)
            scroll_area = QScrollArea()
            scroll_area.setWidgetResizable(True)
            scroll_area.setFrameShape(QFrame.Shape.NoFrame)
            scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
            scroll_area.setWidget(get_native(page))
            self.tabs.addTab(scroll_area, title)
        self.tabs.currentChanged.connect(lambda _: self.refresh_tabs())
        column = Panel(self.open_panel)
        column.add_widgets(self.tabs, stretch=1)
        column.min_width = column.max_width = _CONTROLS_WIDTH_PX
        return column

    def attach_to_window(self) -> None:
        """Overlay napari's canvas, and install the shortcuts and the layout. Idempotent."""
        window, controller = find_ancestor(self, QMainWindow), self.controller
        if window and not self.large_plane and (canvas := find_canvas(window)):
            self.large_plane = self._create_large_plane(controller.viewer, canvas)
            self._shortcuts = WindowShortcuts(
                controller.display, controller.crosshair, window, self.get_key_bindings()
            )
            rows = [self.toolbar, self._planes]
            self.layouts.attach(canvas, self._controls, rows, [self.profile_plot])

    def detach_from_window(self) -> None:
        """Close the controller and revert `attach_to_window`."""
        self.controller.volume_view.close()  # needs a live window, so the controller cannot do it
        self.controller.close()
        if self.large_plane:
            self.layouts.detach()
            self._shortcuts.remove()
            self.large_plane.remove()
        self.large_plane = None

    def get_key_bindings(self) -> dict[str, Action]:
        """Return every window-wide binding. `WindowShortcuts` resolves clashes with napari's."""
        crosshair, navigator = self.controller.crosshair, self.controller.navigator
        return {
            **{key: partial(self._step_slices, count) for key, count in PAGING_KEYS.items()},
            **{key: partial(self._toggle_overlays, *roles) for key, roles in _OVERLAY_KEYS.items()},
            "T": partial(crosshair.toggle_decoration, "corners"),
            "Shift+Q": partial(crosshair.toggle_decoration, "crosshair"),
            "Escape": partial(crosshair.set_active_tool, None),
            "N": navigator.go_to_next_review_item,
            "G": navigator.go_to_worst_slice,
            **self.toolbar.get_key_bindings(),
            **self.open_panel.worklist_panel.get_key_bindings(),
            **self.scan_panel.mask_tools_panel.get_key_bindings(),
            **self.slice_panel.get_key_bindings(),
            **self.export_panel.get_key_bindings(),
        }

    def refresh_tabs(self) -> None:
        """Update the panels that skip updates while hidden, which keeps scrolling fast."""
        self.explanation_panel.refresh()
        self.review_panel.refresh()
        self.support_set_panel.refresh()
        self.regions_panel.refresh()

    def _show_message(self, message: str) -> None:
        self.open_panel.banner.set_text(message)
        if message:  # it may report a failed save, so the banner must be visible
            self.layouts.set_layout(READING)

    def _show_priors(self, anonymous: bool) -> None:
        controller, display = self.controller, self.controller.display
        if (session := display.session) and display.finished_result:
            comparison = PriorComparison(
                session,
                display,
                controller.session_manager,
                controller.model_selection,
                controller.support_sets,
                controller.tasks.closing,
            )
            show_priors_window(self.export_panel, comparison, controller.crosshair.voxel, anonymous)

    def _toggle_overlays(self, *roles: str) -> None:
        if overlays := self.controller.display.overlays:
            overlays.toggle_layers(*roles)

    def _step_slices(self, count: int) -> None:
        """Page the large plane or, in the three-plane layout, the plane under the pointer."""
        crosshair = self.controller.crosshair
        views = self.small_planes if self.layouts.name == THREE_PLANES else []
        hovered_planes = (view.plane for view in views if view.underMouse())
        crosshair.step_slices(next(hovered_planes, crosshair.main_plane), count)


class _DockEventFilter(QObject):
    """Attaches the widget when it is shown, and detaches it when its dock is removed."""

    def __init__(self, widget: SeverityWidget) -> None:
        super().__init__(get_native(widget))
        self._widget = widget
        get_native(widget).installEventFilter(self)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        assert watched and event
        if event.type() == QEvent.Type.Show:
            self._widget.refresh_tabs()
            self._widget.attach_to_window()
        elif event.type() == QEvent.Type.ParentChange and watched.parent() is None:
            self._widget.detach_from_window()
        return False
