"""What a table holds is used, or named as unused, or refused by its cause."""

import datetime
import io
import json

import openpyxl
import pytest
from files import jsonl, saved
from openpyxl.drawing.image import Image as Pasted
from oracle import noise_image

from tvc import InputError, Turn
from tvc.cli.main import run
from tvc.data.problems import ProblemSet
from tvc.evaluate import DataOptions, grade


@pytest.fixture
def table(tmp_path):
    def table(content, suffix="csv"):
        path = tmp_path / f"table.{suffix}"
        if isinstance(content, openpyxl.Workbook):
            content.save(path := path.with_suffix(".xlsx"))
        else:
            path.write_text(content if isinstance(content, str) else jsonl(content))
        return path

    return table


def items(data):
    return list(ProblemSet(data, DataOptions()))


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.mark.parametrize(
    "headers", ["image_0,image_1", "image,Image2", "img1,img2", "image,image_1", "Image 1,Image 2"]
)
def test_every_numbered_image_is_read(table, headers):
    assert items(table(f"question,{headers},answer\nWhy?,a.png,b.png,5"))[0].images == ["a.png", "b.png"]


@pytest.mark.parametrize("headers", ["Option A,Option B", "choice_a,choice_b", "OptionA,OptionB"])
def test_columns_of_options_are_choices(table, headers):
    assert items(table(f"question,image,{headers},answer\nWhy?,,cat,dog,B"))[0].key.choices == ("cat", "dog")


def test_a_job_says_which_columns_it_used(table, folders, tmp_path, capsys):
    path = table("question,image,gold,label,Notes\nWhy?,,5,hard,none")
    run(
        [
            "eval",
            str(path),
            "--out",
            str(tmp_path / "out"),
            "--model",
            str(folders["qwen2_vl"]),
            "--max-new-tokens",
            "1",
        ]
    )
    assert "from the columns question, image, gold. Not used: label, notes." in capsys.readouterr().err


def test_an_empty_response_has_no_stand_in(table):
    rows = [{"answer": "7", "output": "7"}, {"answer": "9", "output": "9", "response": None}]
    summary = grade(table(rows, "jsonl"))
    assert (summary["score"], summary["unanswered"], summary["unused_columns"]) == (0, 2, ["output"])


def test_a_history_is_part_of_the_problem():
    asked, history = {"question": "Who?", "image": None, "answer": "Ada"}, [{"role": "User", "content": "I am Ada."}]
    told, plain = items(row for row in (asked | {"history": history}, asked))
    assert (told.problem(None).history, plain.history) == ((Turn("user", "I am Ada."),), ())
    assert told.fingerprint(None) != plain.fingerprint(None)


def test_merged_cells_hold_for_each_row(table):
    book = workbook(["question", "image", "answer"], ["A?", "a.png", 1], ["B?", None, 2], ["C?", None, 3])
    book.active.merge_cells("B2:B3")
    assert [item.images for item in items(table(book))] == [["a.png"], ["a.png"], []]


def test_pasted_pictures_and_a_second_sheet_are_refused_by_name(table):
    book = workbook(["question", "image", "answer"], ["A?", None, 1])
    book.active.add_image(Pasted(io.BytesIO(saved(noise_image(0)))), "B2")
    with pytest.raises(InputError, match="pictures pasted into a workbook"):
        items(table(book))
    book = workbook(["question", "image", "answer"], ["A?", None, 1])
    book.create_sheet("More").append(["answer", "question", "notes"])
    with pytest.raises(InputError, match="both 'Sheet' and 'More'"):
        items(table(book))


@pytest.mark.parametrize(
    ("value", "shown_as", "right", "wrong"),
    [
        (5 / 6, "0", "5/6", "1"),
        (5 / 6, "0.00", "0.833", "0.8"),
        (42, "00000", "00042", "42"),
        (datetime.date(2021, 5, 1), "mmm-yy", "May-21", "May-22"),
        (datetime.date(2021, 5, 17), "dd/mm/yyyy", "17/05/2021", "18/05/2021"),
    ],
)
def test_a_cells_value_is_right_and_no_other(table, value, shown_as, right, wrong):
    for reply, score in ((right, 100), (wrong, 0)):
        book = workbook(["gold", "response"], [value, f"The answer is {reply}."])
        book.active["A2"].number_format = shown_as
        assert grade(table(book))["score"] == score


def test_what_could_mean_two_things_gets_a_message(table):
    book = workbook(["gold", "response"], [datetime.date(2027, 3, 4), "3/4"])
    book.active["A2"].number_format = "d-mmm"
    for content, suffix, cause in (
        (book, "", "turned into the date 04 Mar"),
        ("gold\tresponse\n3,250\t3.25\n0,5\t0.5", "tsv", "a decimal or a thousands comma"),
        (workbook(["gold", "response"], ["3,250", "3.25"], ["17,5", "17.5"]), "", "a decimal or a thousands comma"),
        ([{"options": ["up", "down"], "answer": 1, "response": "B"}], "jsonl", "if it is an index"),
    ):
        with pytest.raises(InputError, match=cause):
            grade(table(content, suffix or "csv"))


def test_vlmevalkits_variants_cluster_by_their_seed(table):
    rows = "".join(f"{n}\t{n // 2}\t{n % 2}\t5\t{5 + (n == 0)}\n" for n in range(4))
    summary = grade(table(f"index\tqid\tvarid\tanswer\tprediction\n{rows}", "tsv"))
    assert (summary["score"], summary["average"]["score"]) == (50, 75)


def test_samples_of_lmms_eval_are_graded(table):
    rows = [{"doc_id": n, "doc": {"question": "How many?"}, "target": "3", "filtered_resps": [str(n)]} for n in (3, 4)]
    assert grade(table(rows, "jsonl"))["score"] == 50


def test_policies_that_share_no_id_get_scores_and_no_difference(table):
    policies = grade(table("id,policy,gold,response\n1,a,5,5\n2,b,5,6"))["policies"]
    assert [(each["score"], each["difference"]) for each in policies] == [(100, None), (0, None)]


def test_only_a_file_of_verdicts_is_replaced(table, tmp_path):
    responses, other = table("gold,response\n5,5"), table([{"question": "Why?", "answer": "5"}], "jsonl")
    assert grade(responses, tmp_path / "verdicts.jsonl") == grade(responses, tmp_path / "verdicts.jsonl")
    for target in (other, responses, table(workbook(["notes"]))):
        before = target.read_bytes()
        with pytest.raises(InputError, match="would overwrite something other than verdicts"):
            grade(responses, target)
        assert target.read_bytes() == before


def test_held_images_beside_numbered_ones_long_folder_names_and_a_lone_record_are_all_read(tmp_path):
    (folder := tmp_path / "documents/invoices/2024/Acme Corporation/scans/invoice00012/pages").mkdir(parents=True)
    noise_image(0).save(folder / "1.png")
    record = {"question": "Q", "answer": "1", "image": str(folder.relative_to(tmp_path))}
    (tmp_path / "one.json").write_text(json.dumps(record | {"history": [{"role": "system", "text": "Hello."}]}))
    sources = (tmp_path / "one.json", [record | {"image": noise_image(0), "image_1": noise_image(1)}])
    assert [len(item.problem(None).images) for each in sources for item in ProblemSet(each, DataOptions())] == [1, 2]
