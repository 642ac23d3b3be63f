"""Base class of the PACS dialogs, with the controls that manage servers."""

from functools import partial

from magicgui.widgets import Container, FileEdit, LineEdit, Widget
from qtpy.QtWidgets import QLineEdit

from ... import pacs
from ..tasks import TaskRunner
from ..widgets.controls import Button, Dropdown, Panel, PlainLabel
from ..widgets.dialogs import show_form
from . import operations
from .task_panel import PacsTaskPanel

_TEXT_FIELDS = {  # label and placeholder
    "name": ("Name", "What you call it"),
    "url": ("Address", "dicom://AE@HOST:PORT, or https://HOST/PATH for DICOMweb"),
    "own_title": ("Our AE title", "COVIDSEV"),
    "move_port": ("C-MOVE port", "Empty for C-GET"),
    "user": ("User", "If the server asks for one"),
    "secret": ("Password or token", "It is kept in the system's keyring"),
}
_FILE_FIELDS = {"ca_file": "CA certificate", "certificate": "Our certificate", "key": "Its key"}


class PacsPanel(Panel):
    """Creates `server_row` and `task_panel`, which each subclass places in its layout.

    Args:
        tasks: Runs the network requests.
    """

    def __init__(self, tasks: TaskRunner) -> None:
        super().__init__()
        self._tasks, self.task_panel = tasks, PacsTaskPanel(tasks)
        self._form_values: dict[str, object] = {}  # restored after a rejected submission
        self.server_menu = Dropdown(lambda _: None, "The servers that you have added")
        tooltip = "Ask your PACS administrator for the address"
        self.add_button = Button("Add…", self._add_server, tooltip)
        self.test_button = Button("Test", self._test_server, "Check that the server accepts us")
        self.remove_button = Button("Remove", self._remove_server, "Forget this server")
        self.server_row = row = Panel(horizontal=True)
        row.add_widgets(PlainLabel("Server", wrap=False), stretch=1)
        row.add_widgets(self.server_menu, stretch=3)
        row.add_widgets(self.add_button, self.test_button, self.remove_button, stretch=1)
        self.task_panel.running_changed.connect(self._refresh)

    @property
    def server(self) -> str | None:
        """The selected server's name, or None while a task is running."""
        is_available = self.server_menu.choices and not self.task_panel.is_running
        return self.server_menu.value if is_available else None

    def on_shown(self) -> None:
        """Reload the list of servers. Called each time the dialog is opened."""
        if not self.task_panel.is_running:
            self.task_panel.status_label.value = self._reload_servers()
        self._refresh()

    def _refresh(self) -> None:
        self.add_button.enabled = not self.task_panel.is_running
        self.test_button.enabled = self.remove_button.enabled = bool(self.server)

    def _reload_servers(self, selected_name: str | None = None) -> str:
        """Fill the menu, and return the status text."""
        names = [server.name for server in pacs.list_servers()]
        self.server_menu.set_options([(name, name) for name in names], selected_name)
        return "" if names else "No server is known yet. Use Add…."

    def _add_server(self) -> None:
        def on_added(name: str) -> str:
            self._form_values = {}
            return self._reload_servers(name)

        form = _create_server_form()
        form.update(self._form_values)
        if show_form(self, "Add a server", "Nothing is sent to it until you ask.", form):
            add_server = partial(operations.add_server, **form.asdict())
            self._form_values = form.asdict() | {"secret": ""}
            self.task_panel.start_task("Adding…", lambda *_: add_server(), on_added)

    def _test_server(self) -> None:
        if name := self.server:
            self.task_panel.start_task(
                f"Calling {name}…",
                lambda _, cancel: pacs.echo(name, cancel=cancel),
                lambda _: f"{name} answers.",
            )

    def _remove_server(self) -> None:
        if (name := self.server) and show_form(self, "Remove a server", f"Forget {name}?"):
            self.task_panel.start_task(
                "Removing…", lambda *_: pacs.remove_server(name), self._reload_servers
            )


def _create_server_form() -> Container[Widget]:
    fields = {name: LineEdit(name=name, label=label) for name, (label, _) in _TEXT_FIELDS.items()}
    for name, (_, placeholder) in _TEXT_FIELDS.items():
        fields[name].native.setPlaceholderText(placeholder)
    fields["secret"].native.setEchoMode(QLineEdit.EchoMode.Password)
    fields["url"].min_width = 420
    files = [FileEdit(name=key, label=label, nullable=True) for key, label in _FILE_FIELDS.items()]
    form: Container[Widget] = Container()
    form.extend([*fields.values(), *files])  # passed to the constructor, their labels misalign
    return form
