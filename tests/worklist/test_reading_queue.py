from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.worklist import Row, text
from napari_covid_severity.worklist.reading_queue import ReadingQueue
from napari_covid_severity.worklist.rows import MISSING_SOURCE_ERROR


def make_row(number, grade=None, **fields):
    return Row(number, Path(str(number)), **{"graded": bool(grade), "grade": grade} | fields)


def make_queue(*rows, visited=()):
    queue = ReadingQueue()
    queue.sync_rows(rows)
    for number in visited:
        queue.set_current(number)
    return queue


@pytest.fixture
def mixed_rows():
    return make_queue(
        make_row(1, "CT-4", signed=True),
        make_row(2, "CT-4", read=True),
        make_row(3),
        make_row(4, "CT-0"),
        make_row(5, "CT-2", percent=20),
        make_row(6, "CT-2", percent=31),
        make_row(7, error="It is damaged."),
        make_row(8, graded=True, no_grade_reason="a lung is missing"),
    ).ordered_rows


def test_rows_sort_by_state_then_severity(mixed_rows):
    assert [row.number for row in mixed_rows] == [7, 8, 6, 5, 4, 3, 2, 1]


def test_format_missing_grade(mixed_rows):
    assert [text.format_grade(row) for row in mixed_rows[:2]] == ["Error", "No grade"]


def test_format_summary(mixed_rows):
    assert text.format_summary(mixed_rows) == "6 unread, 1 read, 1 signed, 1 waiting for a grade"


@given(st.lists(st.lists(st.tuples(st.integers(1, 9), st.sampled_from(GRADES))), max_size=9))
def test_regrading_never_skips_or_repeats_rows(updates):
    rows = {number: make_row(number) for number in range(1, 7)}
    queue, visited = make_queue(*rows.values()), []
    while row := queue.next:
        queue.set_current(row.number)
        visited.append(row.number)
        for number, grade in updates.pop() if updates else ():
            rows[number] = replace(rows.get(number) or make_row(number), graded=True, grade=grade)
        queue.sync_rows(rows.values())
        assert queue.position == (len(visited), len(rows))
    assert sorted(visited) == sorted(rows)
    revisited = [queue.current.number]
    while row := queue.previous:
        queue.set_current(row.number)
        revisited.append(row.number)
    assert revisited == visited[::-1]
    assert queue.next.number == visited[1]


def test_position_survives_closing():
    rows = [make_row(number, "CT-1") for number in range(1, 5)]
    queue = make_queue(*rows, visited=(1, 2, 3, 2, None))
    assert (queue.previous.number, queue.current, queue.next.number) == (2, None, 3)


def test_position_survives_removal():
    rows = [make_row(number, "CT-1") for number in range(1, 5)]
    queue = make_queue(*rows, visited=(1, 2, 3, 2, None, 2))
    queue.sync_rows([rows[0], *rows[2:]])
    assert (queue.previous.number, queue.current, queue.next.number) == (1, None, 3)


@pytest.fixture
def rows_with_missing():
    present_rows = make_row(1, "CT-3", fingerprint="a"), make_row(2, "CT-1", fingerprint="b")
    return *present_rows, make_row(3, "CT-4", error=MISSING_SOURCE_ERROR)


def test_missing_row_is_skipped(rows_with_missing):
    queue = make_queue(*rows_with_missing)
    assert queue.next is rows_with_missing[0]
    queue.set_current(1)
    assert text.format_position(queue) == "1 of 2, 1 not found"


def test_new_images_requeue_row(rows_with_missing):
    first_row, *other_rows = rows_with_missing
    queue = make_queue(*rows_with_missing, visited=[1])
    queue.sync_rows([replace(first_row, fingerprint="new"), *other_rows])
    for expected_number in (2, 1):
        assert queue.next.number == expected_number
        queue.set_current(expected_number)
    assert queue.next is None
