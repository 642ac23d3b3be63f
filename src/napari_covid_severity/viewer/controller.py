"""Composition root of the viewer's state."""

import atexit

import napari
from qtpy.QtCore import QCoreApplication

from ..analysis import create_backend
from ..model.runtime.executors import get_model_worker
from .editing.click_listener import ClickListener
from .editing.fissure_tool import FissureTool
from .editing.mask_tools import MaskTools
from .editing.measurement_tool import MeasurementTool
from .editing.undo_controller import UndoController
from .editing.undo_stack import UndoStack
from .layers.pool import preload_layer_dependencies
from .layers.volume_view import VolumeView
from .napari_private import unwrap_viewer
from .planes.crosshair import Crosshair
from .planes.navigator import Navigator
from .report.region_monitor import RegionMonitor
from .session.display import ResultDisplay
from .session.loader import ScanLoader
from .session.manager import SessionManager
from .session.model_selection import ModelSelection
from .support_set.controller import SupportSetController
from .support_set.labeller import SliceLabeller
from .tasks import TaskRunner


class ViewerController:
    """Creates and closes the state objects of one viewer.

    Panels and tools receive only the objects that they use, never the controller.

    Args:
        viewer: The napari viewer, or the proxy that napari passes to plugins.
    """

    def __init__(self, viewer: napari.Viewer) -> None:
        self.viewer = viewer = unwrap_viewer(viewer)
        self.tasks = tasks = TaskRunner()
        self.model_selection = models = ModelSelection()
        self.undo_stack = undo_stack = UndoStack()
        self.crosshair = crosshair = Crosshair(viewer)
        self.session_manager = sessions = SessionManager(viewer, models, tasks)
        self.loader = ScanLoader(sessions, tasks)
        self.support_sets = support_sets = SupportSetController(models, sessions, undo_stack, tasks)
        self.display = display = ResultDisplay(sessions, support_sets, crosshair, tasks)
        self.navigator = Navigator(display, crosshair)
        self.region_monitor = RegionMonitor(display, tasks)
        self.labeller = SliceLabeller(display, crosshair, support_sets, undo_stack)
        self.fissure_tool = FissureTool(display, crosshair, tasks)
        self.mask_tools = MaskTools(display, crosshair, undo_stack, tasks)
        self.measurement_tool = MeasurementTool(sessions, crosshair)
        self.volume_view = VolumeView(display, crosshair, tasks)
        self.undo_controller = UndoController(
            undo_stack, sessions, display, crosshair, self.mask_tools.brush, tasks
        )
        self._click_listener = ClickListener(crosshair)
        self._click_listener.clicked.connect(self.fissure_tool.handle_canvas_click)
        self._click_listener.clicked.connect(self.mask_tools.handle_click)
        # In this order, so that the restarted sessions get the new model's prototypes.
        models.changed.connect(support_sets.reload_prototypes)
        models.changed.connect(sessions.restart_sessions)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(self._on_quit)
        atexit.register(self.close)  # before Qt deletes the remaining objects in arbitrary order
        # Warm up while the user chooses a scan.
        tasks.run(preload_layer_dependencies)
        tasks.run(lambda: create_backend(models.model, models.device, get_model_worker()))

    def _on_quit(self) -> None:
        self.tasks.closing.emit()

    def close(self) -> None:
        """Save pending edits, disconnect from the viewer and remove the overlay layers."""
        if not self.tasks.is_closed:
            atexit.unregister(self.close)
            self.tasks.close()
            self._click_listener.close()
            self.mask_tools.close()
            self.crosshair.close()
            self.display.close()


def find_controller(viewer: napari.Viewer | None) -> ViewerController | None:
    """Return the controller of the severity widget docked in `viewer`, or None."""
    for widget in unwrap_viewer(viewer).window.dock_widgets.values() if viewer else ():
        controller = getattr(widget, "controller", None)
        if isinstance(controller, ViewerController) and not controller.tasks.is_closed:
            return controller
    return None
