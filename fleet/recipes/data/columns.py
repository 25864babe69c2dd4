"""From rows to problems, or to a message that says what is wrong with one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fleet.config import Task
from fleet.config.data_files import shown
from fleet.errors import ConfigError, suggest
from fleet.recipes.data.images import inspect, looks_like_an_image, take_images
from fleet.recipes.data.problems import Problem, as_text, fault_of
from fleet.recipes.data.rows import read_rows
from fleet.recipes.data.store import Stored
from fleet.recipes.data.text import MAX_COLUMNS

VERL_ANSWER = "reward_model.ground_truth"
OFFERED = " A reward may also take completion, answer, prompt, messages and row."
READERS, READ_AHEAD = 16, 128  # threads and rows. A network's file system is slow to open a file
UNSEEN = "%s: the model is not shown %r. A column of images is named image or images"
ABSENT: Any = object()

Row = Mapping[str, Any]

logger = logging.getLogger(__name__)


class Needs(NamedTuple):
    """What the rewards and the model ask of a dataset."""

    in_every_row: list[str]
    in_some_row: list[str]
    answer: bool
    """Whether the column of answers must exist."""
    allows_empty_answer: bool
    same_columns: bool
    """Whether a column that only some rows have is None in the others, as in `datasets`."""
    ground_truth: bool
    """Whether a verl reward takes the answer, which every row must then have, if only as null."""
    takes_images: bool
    """Whether the model does."""


def read_problems(
    source: str | list[str], options: Mapping[str, Any], settings: Task, needs: Needs
) -> Sequence[Problem]:
    columns: dict[str, None] = {}
    has_answers = False

    def checked() -> Iterator[Problem]:
        nonlocal has_answers
        for place, row, folder in read_rows(source, options):
            answer_column = _answer_column(row, settings.answer_column, needs)
            yield _problem(place, row, folder, settings, answer_column, needs)
            has_answers = has_answers or _cell(row, answer_column) is not ABSENT
            if needs.same_columns:
                columns.update(dict.fromkeys(row))
                if len(columns) > MAX_COLUMNS:
                    raise ConfigError(f"{place}: a dataset is limited to {MAX_COLUMNS:,} columns")

    if not (problems := Stored(_inspected(checked()))):
        raise ConfigError(f"{shown(source)}: it has no rows")
    first = problems[0]
    if needs.takes_images and not first.images:
        for name in (name for name, cell in first.row.items() if looks_like_an_image(cell)):
            logger.warning(UNSEEN, first.place, name)
    if needs.answer and not has_answers:
        raise _no_column(first.place, first.row, settings.answer_column, "task.answer_column")
    for name in needs.in_some_row:
        if name not in columns:
            raise _no_column(first.place, columns, name, "task.reward", OFFERED)
    if settings.answer_column == Task.answer_column:  # or None would hide a verl row's answer
        columns.pop(Task.answer_column, None)
    problems.defaults = columns
    return problems


def _inspected(problems: Iterator[Problem]) -> Iterator[Problem]:
    def inspected(problem: Problem) -> Problem:
        try:
            return problem._replace(images=tuple(map(inspect, problem.images)))
        except ValueError as error:
            raise ConfigError(f"{problem.place}: {error}") from None

    with ThreadPoolExecutor(READERS) as threads:
        while batch := list(islice(problems, READ_AHEAD)):
            yield from threads.map(inspected, batch) if any(p.images for p in batch) else batch


def _problem(
    place: str, row: dict[str, Any], folder: Path, settings: Task, answer_column: str, needs: Needs
) -> Problem:
    if (prompt := _cell(row, settings.prompt_column)) is ABSENT:
        raise _no_column(place, row, settings.prompt_column, "task.prompt_column")
    try:
        images = take_images(prompt, row, folder, expected=needs.takes_images)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    if fault := fault_of(prompt, len(images)):
        raise ConfigError(f"{place}: {settings.prompt_column!r} {fault}")
    if images and not (needs.takes_images and settings.chat):
        where = next(filter(None, (image.column for image in images)), settings.prompt_column)
        why = "which need task.chat" if needs.takes_images else "and the model takes none"
        raise ConfigError(f"{place}: {where!r} holds images, {why}")
    for name in needs.in_every_row:
        if name not in row:
            raise _no_column(place, row, name, "task.reward", OFFERED)
    cell = _cell(row, answer_column)
    answer = as_text(ground_truth := None if cell is ABSENT else cell)
    is_required = needs.answer and not needs.allows_empty_answer
    if cell is ABSENT and (is_required or needs.ground_truth):
        raise _no_column(place, row, answer_column, "task.answer_column")
    if answer is None and is_required:
        raise ConfigError(f"{place}: {answer_column!r} is empty")
    return Problem(prompt, answer, row, place, ground_truth, images)


def _answer_column(row: Row, column: str, needs: Needs) -> str:
    """Beside verl's, a column `answer` often holds the whole working."""
    may_be_verls = column == Task.answer_column and (needs.ground_truth or row.get(column) is None)
    return VERL_ANSWER if may_be_verls and _cell(row, VERL_ANSWER) is not ABSENT else column


def _cell(row: Row, column: str) -> Any:
    """Dots reach inside a column, unless one has that very name."""
    if column in row:
        return row[column]
    outer, _, inner = column.partition(".")
    return _cell(row[outer], inner) if inner and isinstance(row.get(outer), dict) else ABSENT


def _no_column(place: str, row: Row, column: str, named_by: str, hint: str = "") -> ConfigError:
    outer = column.partition(".")[0]
    inside = [f"{outer}.{name}" for name in row[outer]] if isinstance(row.get(outer), dict) else []
    known = [name[:40] for name in (*inside, *row)][:20]
    return ConfigError(
        f"{place}: no column {column!r}, which {named_by} names. "
        f"It has {known}.{suggest(column, known)}{hint}"
    )
