import base64
import csv
import datetime
import gzip
import io
import json
from dataclasses import replace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import jsonl, saved
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import noise_image

from tvc import InputError
from tvc.data.benchmarks import BENCHMARKS
from tvc.data.problems import ProblemSet
from tvc.data.source import DataOptions
from tvc.data.traces import read_examples

PNG = saved(noise_image(0, (30, 20)))
HELD = {"bytes": PNG, "path": None}
ROWS = [
    {"id": "1", "question": 'Größe, "so"?\nSay; it.', "image": "img/a b.png", "answer": "28%", "choices": ""},
    {"id": "2", "question": "Which?", "image": "img/a b.png", "answer": "None", "choices": "NA|None|null"},
    {"id": "3", "question": "No image?", "image": "", "answer": "0.5", "choices": ""},
]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    (tmp_path / "img/a b.png").write_bytes(PNG)

    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(ProblemSet(tmp_path / name, DataOptions(**options)))

    return read


def essence(items):
    return [(item.id, item.key, item.fingerprint(None)) for item in items]


def delimited(rows, delimiter=",", header=None, **settings):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, **settings)
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["My question set"], [], list(rows[0]), *(list(row.values()) for row in rows)):
        sheet.append(row)
    sheet["A4"], sheet["D4"], sheet["D6"] = 1, 0.28, 0.5
    sheet["D4"].number_format = "0%"
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


FORMS = {
    "a.csv": delimited(ROWS),
    "semicolons.CSV": "sep=;\r\n" + delimited(ROWS, ";"),
    "titled.csv": "\ufeffMy question set,,,,\n\n" + delimited(ROWS) + ",,,,\n\n",
    "headers.csv": delimited(ROWS, header=["ID", " Question ", "Image Path", "ANSWER", "Options"]),
    "windows.txt": delimited(ROWS, "\t").replace("img/", "img\\").encode("utf-16"),
    "mac.tsv": delimited(ROWS, "\t", lineterminator="\r", quoting=csv.QUOTE_ALL),
    "a.json": json.dumps(ROWS, indent=1),
    "by_id.json": json.dumps({row["id"]: row for row in ROWS}),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": jsonl(ROWS),
    "blank_lines.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "a.xlsx": workbook(ROWS),
    "a.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_problems(read, name):
    assert essence(read(name, FORMS[name])) == essence(read("clean.jsonl", jsonl(ROWS)))


def test_cells_are_read_verbatim(read):
    first, second, third = read("a.csv", FORMS["a.csv"])
    assert first.question == ROWS[0]["question"]
    assert second.question == "Which?\nChoices:\n(A) NA\n(B) None\n(C) null"
    assert [len(item.problem(None).images) for item in (first, second, third)] == [1, 1, 0]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;|\t"\n\u2028é', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_question_survives_a_delimited_file(read, questions, delimiter):
    rows = [{"question": question, "image": "", "answer": "1"} for question in questions]
    assert [item.question for item in read("a.csv", delimited(rows, delimiter))] == [text.strip() for text in questions]


def test_other_headers_and_encodings_are_named_by_options(read):
    content = delimited(ROWS, header=["Nr", "Frage", "Bild", "Lösung", "choices"]).encode("cp1252")
    items = read("a.csv", content, columns="id=Nr,question=Frage,image=Bild,answer=Lösung", encoding="cp1252")
    assert essence(items) == essence(read("clean.jsonl", jsonl(ROWS)))


def test_vlmevalkit_with_letter_columns_base64_and_paths_from_a_folder_above(read, tmp_path):
    row = {"index": 1, "question": "Which?", "A": "None", "B": "NA", "C": "", "answer": "B"}
    (tmp_path / "img/mcq").mkdir()
    (named,) = read("img/mcq/a.tsv", delimited([row | {"image_path": "img/a b.png"}], "\t"))
    (held,) = read(
        "b.tsv", delimited([row | {"image_path": "gone.png", "image": base64.b64encode(PNG).decode()}], "\t")
    )
    assert named.key.choices == ("None", "NA")
    assert essence([named]) == essence([held])


def test_a_vlmevalkit_row_may_name_the_row_that_holds_its_image(read):
    images = {1: 2, 2: base64.b64encode(PNG).decode(), 3: 2}
    rows = [{"index": index, "question": "Why?", "answer": 4, "image": image} for index, image in images.items()]
    assert [content for item in read("a.tsv", delimited(rows, "\t")) for [(_, content)] in item.files()] == [PNG] * 3


def test_so_may_a_row_of_traces(tmp_path):
    images = {1: 2, 2: base64.b64encode(PNG).decode()}
    rows = [{"index": index, "question": "Why?", "response": "So.", "image": image} for index, image in images.items()]
    (tmp_path / "a.tsv").write_text(delimited(rows, "\t"))
    assert [example.images for _, example in read_examples(tmp_path / "a.tsv", DataOptions())] == [(PNG,)] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.xlsx", "a.parquet"])
def test_a_row_past_the_limit_is_refused_in_every_format(read, tmp_path, monkeypatch, name):
    for module in ("lines", "json_rows", "sheets", "tables"):
        monkeypatch.setattr(f"tvc.data.formats.{module}.MAX_ROW_CHARACTERS", 50_000)
    monkeypatch.setattr("tvc.data.formats.json_rows._WHOLE_JSON_CHARACTERS", 900)
    monkeypatch.setattr("tvc.data.formats.sheets._WORKBOOK_BYTES", 50_000)
    row = ROWS[2] | {f"note {index}": f"line {index}\n" * 3000 for index in range(60)}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    writers = {"a.jsonl": jsonl, "a.json": json.dumps, "a.csv": delimited, "a.xlsx": workbook}
    with pytest.raises(InputError, match="the limit of"):
        read(name, writers[name]([row]) if name in writers else None)


@pytest.mark.parametrize("cell", ['["img/a b.png", "img/a b.png"]', "img/a b.png; img/a b.png"])
def test_several_images_in_one_cell(read, cell):
    (item,) = read("a.csv", delimited([{"question": "Q", "images": cell, "answer": "[0, 1]"}]))
    assert (len(item.problem(None).images), item.key.golds) == (2, ("[0, 1]",))


def test_numbered_images_labelled_choices_and_listed_answers(read):
    row = {"question": "Q", "image": "img/a b.png", "image_2": "img/a b.png", "answer": '["cat", "dog"]'}
    (item,) = read("a.csv", delimited([row | {"choices": "A. cat|B. dog|C. eel"}]))
    assert (len(item.images), item.key.golds, item.key.choices) == (2, ("cat", "dog"), ("cat", "dog", "eel"))


GOOD = '{"question": "Q", "image": "a.png", "answer": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"question": "Q"', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + "[1]", "line 2: expected an object"),
        ("a.jsonl", GOOD + '{"question": "Q", "image": "a.png"}', "line 2: no answer"),
        ("a.jsonl", GOOD + '{"answer": 1, "image": "a.png"}', "line 2: no question"),
        ("a.jsonl", GOOD.replace("{", '{"id": 1, ') * 2, "line 2: the id '1' is also on line 1"),
        ("a.jsonl", GOOD.replace("image", "picture"), "no image column"),
        ("a.jsonl", GOOD.replace("{", '{"choices": ["x", "y"], '), "line 1: the answer '1' is none of the choices"),
        ("a.jsonl", GOOD + '{"a":' * 100_000, "line 2: JSON nested too deeply"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", GOOD + GOOD.replace("image", "img"), "line 2: no image column, but 'img' names an image"),
        ("a.csv", "question,image,answer,label\nQ,a.png,,hard\n", "line 2: no answer"),
        ("a.csv", "question,image,answer,choices\nQ,a.png,A,|x|;2|x|\n", "cannot split the choices"),
        ("a.csv", 'question,image,answer\n"Two\nlines",a.png,1\nOne, two,a.png,1\n', "line 4: more cells"),
        ("a.csv", 'question,image,answer\n"Open,a.png,1\nQ,a.png,1\n', "line 2: unexpected end of data"),
        ("a.csv", "question;image;answer\nQ;a.png;1,234\n", "line 2: the answer 1,234 may have a decimal"),
        ("a.csv", "question,image,answer\nGröße,a.png,1\n".encode("cp1252"), "--encoding cp1252"),
        ("a.csv", "Frage,Bild\nQ,a.png\n", "--columns"),
        ("a.xlsx", "not a workbook", "Cannot read"),
        ("a.parquet", "not Parquet", "Cannot read"),
        ("a.docx", "", "save it as one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_with_its_line(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


# benchmark: (rows in the hub's schema, what the first problem must be)
HUB = {
    "mathvista": (
        [
            {"pid": "7", "question": "Q", "query": "Hint: Q", "image": "images/7.jpg", "decoded_image": HELD}
            | {"choices": ["B", "A"], "answer": "A", "question_type": "multi_choice", "answer_type": "text"}
        ],
        ("7", "Hint: Q", ("B",), "math"),
    ),
    "mathvision": (
        [{"id": "7", "question": "Q", "options": [], "decoded_image": HELD, "answer": "2", "level": 1, "subject": "s"}],
        ("7", "Q\nSolve the problem step by step. Put your final answer in \\boxed{}.", ("2",), "math"),
    ),
    "mathverse": (
        [
            {"sample_index": index, "problem_version": version, "question": "", "question_for_eval": "Q"}
            | {"query_cot": "See the image.", "image": HELD, "answer": "2"}
            for index, version in (("6", "Text Lite"), ("7", "Vision Only"))
        ],
        ("7", "See the image.", ("2",), "math"),
    ),
    "dynamath": (
        [
            {
                "id": seed,
                "question": "Q",
                "decoded_image": HELD,
                "ground_truth": "2",
                "answer_type": "float",
                "subject": "s",
            }
            for seed in ("7", "8")
        ],
        ("7-1", "Q\n" + BENCHMARKS["dynamath"].instruction, ("2",), "math"),
    ),
    "olympiadbench": (
        [
            {"id": 7, "question": "Q ![](https://x.invalid/a.jpg)", "context": "C", "image_1": HELD, "image_2": None}
            | {"final_answer": ["$1,2$"], "is_multiple_answer": True, "error": "1e-2"}
        ],
        ("7", "C\nQ\n" + BENCHMARKS["olympiadbench"].instruction, ("$1,2$",), "math"),
    ),
    "chartqa": (
        [{"question": "Q", "image": HELD, "answer": "2", "type": "human_test"}],
        ("1", "Q\nAnswer the question using a single word or phrase.", ("2",), "relaxed"),
    ),
    "docvqa": (
        [{"questionId": "7", "question": "Q", "image": HELD, "answers": ["a", "b"]}],
        ("7", "Q\nAnswer the question using a single word or phrase.", ("a", "b"), "anls"),
    ),
}


@pytest.mark.parametrize("name", HUB)
def test_benchmarks_load_by_name_through_datasets_and_from_their_own_files(name, tmp_path, monkeypatch):
    import datasets

    (rows, expected), hub = HUB[name], BENCHMARKS[name].hub
    table = datasets.Dataset.from_list(rows)
    for column in (column for column, value in rows[0].items() if value is HELD):
        table = table.cast_column(column, datasets.Image())
    for split in hub.splits:
        table.to_parquet(tmp_path / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in hub.splits]
    card = {"configs": [{"config_name": hub.config or "default", "data_files": files}]}
    (tmp_path / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], hub=hub._replace(repository=str(tmp_path))))

    by_name = ProblemSet(name, DataOptions(limit=1))
    from_file = ProblemSet(tmp_path / f"{hub.splits[0]}.parquet", DataOptions())
    assert len(by_name) == len(hub.splits)  # for DynaMath, one seed in all its variants
    for problems in (by_name, from_file):
        item = next(iter(problems))
        assert (problems.benchmark.name, item.id, item.wording(None), item.key.golds, item.key.metric) == (
            name,
            *expected,
        )
        assert [picture.size for picture in item.problem(None).images] == [(30, 20)]


def test_decimal_commas_in_a_tolerance_are_no_list(read):
    (item,) = read("q.csv", "question;image;answer;tolerance\nHow long?;;2,5;0,05\n")
    assert item.key.tolerance == 0.05


@pytest.mark.parametrize(
    ("value", "number_format", "gold"),
    [
        (1 / 3, "0.00", "0.333333333333333"),
        (2 / 3, "0.0%", "66.6666666666667%"),
        (0.125, "0%", "12.5%"),
        (28, '0"%"', "28%"),
        (1200, "#,##0.00", "1200"),
        (datetime.time(3, 30), "h:mm", "3:30"),
    ],
)
def test_a_spreadsheets_answer_keeps_its_digits_and_its_unit(read, tmp_path, value, number_format, gold):
    book = openpyxl.Workbook()
    for row in (["question", "image", "answer"], ["How much?", None, value]):
        book.active.append(row)
    book.active["C2"].number_format = number_format
    book.save(tmp_path / "q.xlsx")
    assert read("q.xlsx")[0].key.golds == (gold,)


def test_long_lines_named_json_are_found_beside_a_readme(read, tmp_path):
    (tmp_path / "README.txt").write_text("My questions.")
    (tmp_path / "q.json").write_text(jsonl([row | {"note": "x" * 2**20} for row in ROWS]))
    assert essence(read("")) == essence(read("clean.jsonl", jsonl(ROWS)))


def test_labels_that_are_not_the_choices_do_not_hide_them(read):
    row = {"question": "Shop A: 5 kg. Shop B: 7 kg. Which unit?", "choices": "ounce|gram", "answer": "B", "image": ""}
    assert read("q.jsonl", jsonl([row]))[0].question.endswith("(A) ounce\n(B) gram")


def test_common_headers_do_not_make_a_file_dynamath():
    rows = [{"id": "geo-0", "question": "Q", "image": "", "ground_truth": "1", "answer_type": "int", "subject": "geo"}]
    assert ProblemSet(rows, DataOptions()).benchmark.name == "custom"
