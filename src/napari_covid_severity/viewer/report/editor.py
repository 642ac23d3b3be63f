"""Editing and signing of the active scan's report."""

from dataclasses import replace

from psygnal import Signal

from ...annotations import MAX_KEY_IMAGES, KeyImage, Report, Signature
from ...measurement.regions import measure_regions
from ...signing import get_valid_signature, sign
from ..planes.crosshair import Crosshair
from ..preferences import get_setting, set_setting
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner


class ReportEditor:
    """Writes each change to its session at once, so that none is lost or reaches another scan.

    Args:
        display: Supplies the session and its result.
        crosshair: Supplies the key image on screen.
        tasks: Creates and verifies signatures.

    Attributes:
        signature: The report's signature if it has been verified as still valid, otherwise None.
    """

    changed = Signal()

    def __init__(self, display: ResultDisplay, crosshair: Crosshair, tasks: TaskRunner) -> None:
        self.signature: Signature | None = None
        self.is_signing = False
        self._display, self._crosshair, self._tasks = display, crosshair, tasks
        self._verified_state: tuple[object, ...] = ()
        display.changed.connect(self._verify_signature)

    @property
    def session(self) -> ScanSession | None:
        """The active session, once its reading is loaded and its result is finished."""
        session = self._display.session
        return (
            session if session and session.is_editable and self._display.finished_result else None
        )

    @property
    def report(self) -> Report:
        """The report of `session`, or an empty one."""
        return self.session.annotations.report if self.session else Report()

    @property
    def last_signer(self) -> str:
        """The name last used to sign, on any day."""
        return get_setting("signer")

    @property
    def current_image(self) -> KeyImage | None:
        """The slice in the main plane, or None in the 3-D view."""
        crosshair = self._crosshair
        if not (self.session and crosshair.layer) or crosshair.viewer.dims.ndisplay == 3:
            return None
        return KeyImage(plane := crosshair.main_plane, int(crosshair.voxel[plane]))

    def update_report(self, **fields: object) -> None:
        """Replace the given `fields` of the report."""
        if self.session:
            self.session.set_report(replace(self.report, **fields))

    def toggle_key_image(self) -> None:
        """Add `current_image` to the key images, or remove it."""
        image, key_images = self.current_image, self.report.key_images
        if image in key_images:
            self.update_report(key_images=tuple(other for other in key_images if other != image))
        elif len(key_images) == MAX_KEY_IMAGES:
            self._tasks.show_message(f"A report has up to {MAX_KEY_IMAGES} key images. Remove one.")
        elif image:
            self.update_report(key_images=tuple(sorted([*key_images, image])))

    def go_to_key_image(self, image: KeyImage) -> None:
        """Show `image` in the main plane."""
        crosshair = self._crosshair
        if crosshair.main_plane != image.plane or not self.current_image:
            crosshair.set_main_plane(image.plane)
        crosshair.step_slices(image.plane, image.position - crosshair.voxel[image.plane])

    def can_sign(self, name: str) -> bool:
        """Return whether `name` can sign now, and has not already signed this result."""
        has_signed = self.signature and self.signature.name.split() == name.split()
        return bool(self.session and name.strip() and not self.is_signing and not has_signed)

    def sign_report(self, name: str) -> None:
        """Sign the current result as `name`. An edit made during signing leaves it preliminary."""
        if not (session := self.session):
            return
        result, lobe_mask = self._display.compute_result(session), session.lobe_mask

        def create_signature() -> Signature | None:
            signed = sign(result, name, regions=measure_regions(result, lobe_mask))
            return signed.opinion.report.signature

        def on_result(signature: Signature | None) -> None:
            assert signature is not None
            set_setting("signer", signature.name)
            if session.lobe_mask is lobe_mask:
                session.set_report(replace(session.annotations.report, signature=signature))

        self._set_signing(True)
        self._tasks.run(create_signature, on_result, on_finished=lambda: self._set_signing(False))

    def _set_signing(self, is_signing: bool) -> None:
        self.is_signing = is_signing
        self.changed.emit()

    def _verify_signature(self) -> None:
        """The report shows as preliminary until the masks have been hashed in the background."""
        session = self.session
        state = (session, session.predictions.revision, session.annotations) if session else ()
        if state == self._verified_state:
            return
        self._verified_state, self.signature = state, None
        self.changed.emit()

        def on_result(signature: Signature | None) -> None:
            if self._verified_state is state:
                self.signature = signature
                self.changed.emit()

        if session and session.annotations.report.signature:
            result = self._display.compute_result(session)
            self._tasks.run(lambda: get_valid_signature(result), on_result)
