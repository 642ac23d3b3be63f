"""Selection of a prior, and its comparison with the current scan in the background."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from psygnal import Signal, SignalInstance

from ...export.anonymization import anonymize_follow_up
from ...export.text.findings import RESEARCH_ONLY
from ...export.text.followup import format_follow_up_paragraph
from ...followup.comparison import FollowUp, is_same_patient
from ...results.result import Result
from ...scan import AmbiguousScanError, Exam, Scan
from ..session.display import ResultDisplay
from ..session.manager import SessionManager
from ..session.model_selection import ModelSelection
from ..session.scan_session import ScanSession
from ..support_set.controller import SupportSetController
from ..tasks import TaskRunner
from ..widgets.dialogs import copy_findings
from .candidates import PriorCandidate, find_at_path, find_in_worklist, grade_candidate

_GRADING = "Grading the prior…"
_NO_MATCH = "No scan there is known to be this patient's. Tick Any patient to list them."
_NO_PRIOR = "No other scan of this patient is open. Open a prior above."


class PriorComparison:
    """The state behind the priors window.

    Args:
        session: The current scan.
        display: Computes the results of open scans, and signals their changes.
        session_manager: Supplies the open scans, which are candidates.
        model_selection: Supplies the model and device for a prior that is not open.
        support_sets: Supplies the prototypes for a prior that is not open.
        viewer_closing: Emitted when the viewer closes.

    Attributes:
        follow_up: The comparison, or None for the reason in `status_text`.
        needs_confirmation: Whether the headers fail to show that the patient is the same.
        is_confirmed: Whether the user has confirmed it for the selected prior.
        is_stale: Whether a compared scan was edited after `follow_up` was computed.
    """

    changed = Signal()
    message_posted = Signal(str)  # the outcome of an export, or an error
    ambiguity_found = Signal(AmbiguousScanError, object)  # and a callback for the answer
    expired = Signal()  # the viewer has closed, or displays another patient

    def __init__(
        self,
        session: ScanSession,
        display: ResultDisplay,
        session_manager: SessionManager,
        model_selection: ModelSelection,
        support_sets: SupportSetController,
        viewer_closing: SignalInstance,
    ) -> None:
        self.session, self.status_text = session, _NO_PRIOR
        self.prior: PriorCandidate | None = None
        self.follow_up: FollowUp | None = None
        self.needs_confirmation = self.is_confirmed = self.is_stale = self._is_swapped = False
        self._display, self._session_manager = display, session_manager
        self._model_selection, self._support_sets = model_selection, support_sets
        other_sessions = (other for other in session_manager.sessions if other is not session)
        self._candidates = list(map(PriorCandidate.from_session, other_sessions))
        self._prior_result: Result | None = None  # of a prior that is not open in the viewer
        self._compared_states: dict[ScanSession, tuple[object, ...]] = {}
        self._tasks, self._cancel_event = TaskRunner(), Event()
        self._connections = [
            (self._tasks.message_posted, self.message_posted),
            (display.changed, self._check_sessions),
            (session_manager.added, self._add_session),
            (viewer_closing, self.expired),
        ]
        for signal, slot in self._connections:
            signal.connect(slot)
        self._tasks.run(partial(find_in_worklist, session.scan.exam), self._add_candidates)

    def close(self) -> None:
        """Cancel the work in progress, and disconnect from the viewer."""
        self._cancel_event.set()
        self._tasks.close()
        for signal, slot in self._connections:
            signal.disconnect(slot)

    def list_candidates(self, *, any_patient: bool = False) -> list[PriorCandidate]:
        """Return this patient's scans, or all if `any_patient`, the latest earlier one first."""
        available = (None, *self._session_manager.sessions)
        return [
            candidate
            for candidate in sorted(self._candidates, key=self._get_sort_key)
            if candidate is self.prior
            or (candidate.session in available and (any_patient or self._matches(candidate.exam)))
        ]

    def select_default_prior(self) -> None:
        """Select the first candidate, unless a prior is already selected."""
        if not self.prior and (candidates := self.list_candidates()):
            self.select_prior(candidates[0])

    def select_prior(self, prior: PriorCandidate) -> None:
        """Start comparing with `prior`."""
        self._reset_selection(prior)
        self.compare_scans()

    def open_path(self, path: Path) -> None:
        """Select the scan at `path` or, of several there, this patient's best candidate."""

        def add_candidates(scans: list[PriorCandidate]) -> None:
            self._candidates += scans
            if len(scans) > 1:
                scans = [candidate for candidate in self.list_candidates() if candidate in scans]
            if scans:
                self.select_prior(scans[0])
            else:
                self._set_follow_up(None, _NO_MATCH)

        self._reset_selection(None)
        self._run_task("Looking for scans…", partial(find_at_path, path), add_candidates)

    def set_confirmed(self, is_confirmed: bool) -> None:
        """Record, as `is_confirmed`, the user's statement that the patient is the same."""
        self.is_confirmed = is_confirmed
        self.compare_scans()

    def swap_order(self) -> None:
        """Reverse the order of scans whose headers do not determine it."""
        self._is_swapped = not self._is_swapped
        self.compare_scans()

    def compare_scans(self) -> None:
        """Recompute `follow_up`, grading the prior first if necessary."""
        assert self.prior
        self._cancel_task()
        session = self.prior.session
        if session and session.is_running:
            self._set_follow_up(None, _GRADING)
            session.finished.connect(self._skip_if_cancelled(self.compare_scans))
        elif session and session.is_editable:
            self._register_scans(self._display.compute_result(session))
        elif self._prior_result:
            self._register_scans(self._prior_result)
        else:
            self._grade_prior(self.prior)

    def copy_findings(self, *, anonymous: bool) -> None:
        """Put the findings on the clipboard, without identifying information if `anonymous`."""
        if self.follow_up:
            follow_up = anonymize_follow_up(self.follow_up) if anonymous else self.follow_up
            sentences = format_follow_up_paragraph(follow_up), *follow_up.warnings, RESEARCH_ONLY
            self.message_posted.emit(copy_findings(" ".join(sentences)))

    def save_report(self, follow_up: FollowUp, path: Path, *, anonymous: bool) -> None:
        """Write `follow_up` as PDF to `path`, without identifying information if `anonymous`."""

        def write_pdf() -> str:
            from ...export.pdf.followup import write_follow_up_report

            write_follow_up_report(follow_up, path, anonymous=anonymous)
            return f"Saved {path.name}."

        self.message_posted.emit("Writing the report…")
        self._tasks.run(write_pdf, self.message_posted.emit)

    def _reset_selection(self, prior: PriorCandidate | None) -> None:
        self.prior, self._prior_result = prior, None
        # A confirmation is valid only for the prior that it was given for.
        self.needs_confirmation = self.is_confirmed = self._is_swapped = False
        self._cancel_task()

    def _cancel_task(self) -> None:
        self._cancel_event.set()
        self._cancel_event, self._compared_states, self.is_stale = Event(), {}, False

    def _grade_prior(self, prior: PriorCandidate) -> None:
        def update_prior(**changes: Any) -> PriorCandidate:
            self.prior = self._candidates[self._candidates.index(prior)] = replace(prior, **changes)
            return self.prior

        def apply_answer(answer: dict[str, Any]) -> None:
            read_options = {**prior.read_options, **answer}
            self.select_prior(update_prior(read_options=read_options, session=None))

        def handle_outcome(outcome: Result | AmbiguousScanError) -> None:
            if isinstance(outcome, Result):
                update_prior(default_title=outcome.scan.title, exam=outcome.scan.exam)
                self._prior_result = outcome
                self._register_scans(outcome)
            else:
                self._set_follow_up(None, outcome.question)
                self.ambiguity_found.emit(outcome, apply_answer)

        model, device = self._model_selection.model, self._model_selection.device
        prototypes = self._support_sets.prototypes
        task = partial(grade_candidate, prior, model, device, prototypes, self._cancel_event)
        self._run_task(_GRADING, task, handle_outcome)

    def _register_scans(self, prior: Result) -> None:
        assert self.prior
        self.needs_confirmation = not self._matches(prior.scan.exam)
        if self.needs_confirmation and not self.is_confirmed:
            self._set_follow_up(None, _format_patient_mismatch(prior.scan, self.session.scan))
            return
        other_sessions = [*self._find_intermediate_sessions(prior), self.session]
        results = [prior, *map(self._display.compute_result, other_sessions)]
        sessions = [self.prior.session, *other_sessions]
        lobe_masks = [session.lobe_mask if session else None for session in sessions]
        self._compared_states = {session: _get_state(session) for session in sessions if session}
        step = -1 if self._is_swapped else 1

        def create_follow_up() -> FollowUp:
            follow_up = FollowUp(results[::step], lobe_masks[::step], same_patient=True)
            _ = follow_up.warnings  # cached here, off the GUI thread
            return follow_up

        self._run_task("Registering…", create_follow_up, self._set_follow_up)

    def _run_task[T](
        self, text: str, task: Callable[[], T], on_result: Callable[[T], None]
    ) -> None:
        self._set_follow_up(None, text)
        on_error = self._skip_if_cancelled(partial(self._set_follow_up, None))
        self._tasks.run(task, self._skip_if_cancelled(on_result), on_error=on_error)

    def _skip_if_cancelled(self, callback: Callable[..., None]) -> Callable[..., None]:
        cancel_event = self._cancel_event
        return lambda *arguments: None if cancel_event.is_set() else callback(*arguments)

    def _set_follow_up(self, follow_up: FollowUp | None, status_text: str = "") -> None:
        self.follow_up, self.status_text = follow_up, status_text
        self.changed.emit()

    def _matches(self, exam: Exam) -> bool:
        return is_same_patient(exam, self.session.scan.exam)

    def _get_sort_key(self, candidate: PriorCandidate) -> tuple[bool, bool, int]:
        """Earlier days, then later days, then the same day, which may be the current scan."""
        days = ((self.session.scan.exam.day or date.max) - (candidate.exam.day or date.min)).days
        return days == 0, days < 0, abs(days)

    def _find_intermediate_sessions(self, prior: Result) -> list[ScanSession]:
        """Return the patient's open scans dated between the two, which join the trend."""
        if not (prior.scan.exam.day and self.session.scan.exam.day):
            return []
        first_day, last_day = sorted([prior.scan.exam.day, self.session.scan.exam.day])
        return [
            session
            for candidate in self.list_candidates()
            if (session := candidate.session) and session.is_editable
            if first_day < (candidate.exam.day or first_day) < last_day
            if not self._display.compute_result(session).incomplete_reason
        ]

    def _add_candidates(self, candidates: list[PriorCandidate]) -> None:
        known_uids = {candidate.exam.series_uid for candidate in self._candidates} - {""}
        if added := [other for other in candidates if other.exam.series_uid not in known_uids]:
            self._candidates += added
            self.changed.emit()
            if self.status_text == _NO_PRIOR:
                self.select_default_prior()

    def _add_session(self, session: ScanSession) -> None:
        series_uid = session.scan.exam.series_uid or None
        self._candidates = [
            candidate
            for candidate in self._candidates
            if candidate.exam.series_uid != series_uid or candidate is self.prior
        ] + [PriorCandidate.from_session(session)]
        self.changed.emit()
        self._tasks.post(self.select_default_prior)  # after the session's analysis has started

    def _check_sessions(self) -> None:
        active, states = self._display.session, self._compared_states.items()
        is_compared = active is self.session or (self.prior and active is self.prior.session)
        is_related = active and (is_compared or self._matches(active.scan.exam))
        if self.session not in self._session_manager.sessions or not is_related:
            self.expired.emit()
        elif not self.is_stale and any(_get_state(session) != state for session, state in states):
            self.is_stale = True
            self.changed.emit()


def _get_state(session: ScanSession) -> tuple[object, ...]:
    annotations = session.annotations
    return session.predictions.revision, annotations.grade, annotations.clicks, session.lobe_mask


def _format_patient_mismatch(*scans: Scan) -> str:
    prior, current = (
        f"{scan.title} (ID {scan.exam.patient_id or 'not recorded'}"
        f"{scan.exam.birth_date and f', born {scan.exam.birth_date}'})"
        for scan in scans
    )
    return (
        f"The headers do not show that {prior} and {current} are of one patient. "
        "Confirm it above, or choose another prior."
    )
