"""The text that the viewer shows for the worklist, and its search filter."""

from collections import Counter
from collections.abc import Collection

from .reading_queue import ReadingQueue
from .rows import STATES, UNREAD, Row


def format_grade(row: Row) -> str:
    """Return the grade or status of `row`. An empty cell could be mistaken for a normal scan."""
    if row.grade:
        return row.grade
    return "No grade" if row.graded else "Waiting" if row.is_waiting else "Error"


def format_percent(row: Row) -> str:
    """Return the involvement of `row` to one decimal, or "" if it has none."""
    return "" if row.percent is None else f"{row.percent:.1f}"


def format_note(row: Row) -> str:
    """Return the error of `row`, else why it has no grade, else its series description."""
    if row.error or not row.graded:
        return row.error
    if reason := row.no_grade_reason:
        return f"{reason[0].upper()}{reason[1:]}."
    return row.exam.description if row.fingerprint else "From the cohort's results."


def matches_search(row: Row, query: str) -> bool:
    """Check that each term of `query` is in the name, ID, accession number or date of `row`."""
    exam = row.exam
    text = f"{row.patient} {exam.patient_id} {exam.accession} {exam.day or ''}".casefold()
    return all(term in text for term in query.casefold().replace(",", " ").split())


def format_summary(rows: Collection[Row]) -> str:
    """Count `rows` by state, as in "6 unread, 1 signed"."""
    if not rows:
        return "The worklist is empty. Use Open folder… on a folder of patients."
    state_counts = Counter(row.state for row in rows)
    counts = {
        **{state: state_counts[state] for state in STATES},
        "waiting for a grade": sum(row.is_waiting for row in rows),
        "not found": sum(row.is_missing for row in rows),
    }
    return ", ".join(f"{count} {label}" for label, count in counts.items() if count)


def format_position(queue: ReadingQueue) -> str:
    """Return the position in `queue`, as in "3 of 12", and how many missing scans Next skips."""
    position, row_count = queue.position
    missing_count = sum(row.is_missing and row.state == UNREAD for row in queue.rows.values())
    return f"{position} of {row_count}" + f", {missing_count} not found" * bool(missing_count)
