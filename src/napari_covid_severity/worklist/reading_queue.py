"""The order in which the worklist is read."""

from collections.abc import Iterable
from operator import attrgetter

from .rows import UNREAD, Row


class ReadingQueue:
    """Visited rows in the order of their visits, followed by the others by `Row.sort_key`.

    A grade that arrives or changes therefore cannot make Next skip or repeat a row.
    """

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}  # by number, in `sort_key` order
        self._back: list[int] = []  # visited before the current row
        self._forward: list[int] = []  # visited after it
        self._current: int | None = None
        self._is_current_requeued = False

    def sync_rows(self, rows: Iterable[Row]) -> None:
        """Replace the rows with `rows`. One with new images, or marked unread, is requeued."""
        previous_rows = self.rows
        self.rows = {row.number: row for row in sorted(rows, key=attrgetter("sort_key"))}

        def is_visited(number: int) -> bool:
            row = self.rows.get(number)
            return row is not None and not _should_requeue(previous_rows[number], row)

        self._back = list(filter(is_visited, self._back))
        self._forward = list(filter(is_visited, self._forward))
        if self._current not in self.rows:
            self._current, self._is_current_requeued = None, False
        elif self._current is not None and not is_visited(self._current):
            self._is_current_requeued = True

    @property
    def current(self) -> Row | None:
        return None if self._current is None else self.rows[self._current]

    @property
    def has_started(self) -> bool:
        return bool(self._history)

    @property
    def ordered_rows(self) -> list[Row]:
        return [*(self.rows[number] for number in self._history), *self._unvisited_rows]

    @property
    def next(self) -> Row | None:
        if self._forward:
            return self.rows[self._forward[0]]
        requeued = [self.current] if self.current and self._is_current_requeued else []
        return next(filter(_is_pending, [*self._unvisited_rows, *requeued]), None)

    @property
    def previous(self) -> Row | None:
        return self.rows[self._back[-1]] if self._back else None

    @property
    def position(self) -> tuple[int, int]:
        """The 1-based position, and the number of rows visited or reachable with Next."""
        row_count = len(self._history) + sum(map(_is_pending, self._unvisited_rows))
        return len(self._history) - len(self._forward), row_count

    def set_current(self, number: int | None) -> None:
        """Visit the row with this `number`. None leaves the current row and keeps the position."""
        if self._is_current_requeued:
            self._current, self._is_current_requeued = None, False
        history = self._history
        if number is not None and number in self.rows:
            index = history.index(number) if number in history else len(history)
            self._back, self._current, self._forward = history[:index], number, history[index + 1 :]
        else:
            self._back, self._current = history[: len(history) - len(self._forward)], None

    @property
    def _history(self) -> list[int]:
        return [*self._back, *([] if self._current is None else [self._current]), *self._forward]

    @property
    def _unvisited_rows(self) -> list[Row]:
        visited = set(self._history)
        return [row for number, row in self.rows.items() if number not in visited]


def _is_pending(row: Row) -> bool:
    return row.state == UNREAD and not row.is_missing


def _should_requeue(previous: Row, updated: Row) -> bool:
    has_new_images = bool(previous.fingerprint) and updated.fingerprint != previous.fingerprint
    return updated.state == UNREAD and (previous.state != UNREAD or has_new_images)
