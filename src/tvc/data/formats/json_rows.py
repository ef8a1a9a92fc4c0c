"""The records of a JSON or JSONL file."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from tvc.core.errors import InputError, first_line
from tvc.data.formats.lines import MAX_ROW_CHARACTERS, read_lines, table_suffix, too_long
from tvc.data.rows import Row, column_name, is_empty

_WHOLE_JSON_CHARACTERS = 128 * 2**20


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text, parse_float=str)  # as written: 0.50 has two decimals
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}); correct it.") from None
    except RecursionError:
        raise InputError(f"{path}, line {first_line_number}: JSON nested too deeply; flatten it.") from None


def json_rows(path: Path, file: IO[str]) -> Iterator[Row]:
    records: Iterable[tuple[str, Any]]
    if _has_a_record_a_line(path, file):
        lines = ((number, line.strip("\ufeff \t\n")) for number, line in enumerate(read_lines(path, file), 1))
        records = ((f"line {number}", _parse_json(line, path, number)) for number, line in lines if line)
    elif len(text := file.read(_WHOLE_JSON_CHARACTERS + 1)) > _WHOLE_JSON_CHARACTERS:
        records = _long_json_list(path, text, file)
    else:
        records = ((f"record {index}", each) for index, each in enumerate(_records(_parse_json(text, path, 1)), 1))
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place}: expected an object with named fields, not {str(record)[:40]!r}.")
        if not all(map(is_empty, record.values())):
            yield Row({column_name(name): value for name, value in record.items()}, path, place)


def _long_json_list(path: Path, opening: str, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """A ShareGPT file of gigabytes is one list, which must not be held in memory."""
    import ijson

    if not opening.lstrip().startswith("["):
        raise InputError(f"{path} is over 128 Mi characters and is not a list of records; save it as JSONL.")
    records, number, unfinished = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(records, "item")
    pieces = (opening[start : start + 2**20] for start in range(0, len(opening), 2**20))
    try:
        for piece in chain(pieces, iter(lambda: file.read(2**20), "")):
            parser.send(piece.encode())
            yield from ((f"record {index}", record) for index, record in enumerate(records, number + 1))
            number, unfinished = number + len(records), 0 if records else unfinished + len(piece)
            if unfinished > MAX_ROW_CHARACTERS:
                raise too_long(path, f"record {number + 1}")
            records.clear()
        parser.close()
    except ijson.JSONError as error:
        raise InputError(f"{path}, after record {number}: not valid JSON ({first_line(error)}); correct it.") from None


def _has_a_record_a_line(path: Path, file: IO[str]) -> bool:
    """By the content, since each of .json and .jsonl is often given to the other."""
    lines = list(
        islice(filter(None, (line.strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))), 2)
    )
    file.seek(0)
    if not lines or lines[0].startswith("[") or lines[0] == "{":
        return not lines
    return table_suffix(path) != ".json" or (len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{"))


_FIELDS_OF_A_RECORD = ("question", "response", "history", "messages", "conversations")


def _records(document: Any) -> list[Any]:
    """A list of records, records under their ids, a list under one key, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if all(isinstance(value, dict) for value in document.values()):
        return [{"id": name} | record for name, record in document.items()]
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    is_a_record = any(str(name).lower() in _FIELDS_OF_A_RECORD for name in document)
    return lists[0] if len(lists) == 1 and not is_a_record else [document]
