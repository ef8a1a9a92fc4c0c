"""A row means the same to the readers of problems, of responses and of traces."""

import json

import pytest
from files import lines
from oracle import noise_image
from servers import asking

import tvc
from tvc.core.problem import Turn
from tvc.curate import curate_zoom
from tvc.data.examples import BadExample
from tvc.data.problems import ProblemSet
from tvc.data.responses import read_responses
from tvc.data.source import DataOptions
from tvc.data.traces import read_examples
from tvc.engine.remote.dialect import changed_sampling
from tvc.engine.remote.uploads import message
from tvc.models.flat import flatten
from tvc.policy import Policy
from tvc.train.sequences import sequences

ROW = {"question": "Sum?", "answer": "3", "response": "3", "image": "a.png"}
BETWEEN = ["\n  Before: ", noise_image(0), " After: ", noise_image(1), " What changed?"]


def read_thrice(rows, folder, **options):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    reading = DataOptions(**options)
    examples = [example for _, example in read_examples(path, reading)]
    return list(ProblemSet(path, reading)), list(read_responses(path, reading)), examples


def test_questions_about_one_image_are_a_cluster_that_a_limit_may_split(tmp_path):
    rows = [ROW | {"image": f"{index // 3}.png"} for index in range(6)]
    problems, responses, _ = read_thrice(rows, tmp_path)
    assert [each.cluster for each in problems] == [each.cluster for each in responses]
    assert len({each.cluster for each in responses}) == 2
    assert list(map(len, read_thrice(rows, tmp_path, limit=2))) == [2, 2, 2]


@pytest.mark.parametrize(
    ("cells", "key"), [({"benchmark": "ChartQA"}, ("relaxed", None)), ({"qid": 1, "varid": 1}, ("math", 0.001))]
)
def test_a_row_belongs_to_one_benchmark(tmp_path, cells, key):
    assert {(each.key.metric, each.key.tolerance) for (each,) in read_thrice([ROW | cells], tmp_path)} == {key}


@pytest.mark.parametrize(("reason", "finished"), [("STOP", True), (None, True), ("length", False), ("abort", False)])
def test_a_response_is_finished_or_not_in_every_form(tmp_path, reason, finished):
    talk = {"conversations": [{"from": "human", "value": "<image>Sum?"}, {"from": "gpt", "value": "3"}]}
    _, responses, examples = read_thrice([ROW | {"finish_reason": reason} | more for more in ({}, talk)], tmp_path)
    assert {each.finished for each in responses + examples} == {finished}


def test_messages_that_can_be_asked_can_be_trained_on(tmp_path):
    (question,) = asking("Why?", noise_image(0))
    question["content"].append({"type": "image", "image": str(tmp_path / "b.png")})
    messages = [{"role": "developer", "content": "Be brief."}, question, {"role": "assistant", "content": "So."}]
    ((_, example),) = read_examples([{"messages": messages}], DataOptions())
    assert (example.history, example.response) == ((Turn("system", "Be brief."),), "So.")
    assert (example.images[0][:4], example.images[1].name) == (b"\x89PNG", "b.png")


def interleaved(**cells):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else asking("", part)[0]["content"][0]
        for part in BETWEEN
    ]
    return {"messages": [{"role": "user", "content": content}], "answer": "17"} | cells


@pytest.mark.parametrize("hint", ["", "Both show one wall.\n"])
def test_images_keep_their_places_in_a_question_that_is_trimmed_or_has_a_hint(hint):
    (item,) = ProblemSet([interleaved(hint=hint)], DataOptions())
    problem = item.problem(None)
    (turn,) = problem.turns(problem.question, None)
    assert turn.around_images() == [f"{hint}Before: ", " After: ", " What changed?"]
    sent = message(turn.role, turn.parts(iter(problem.pictures())))["content"]
    assert [part["type"] for part in sent] == ["text", "image_url", "text", "image_url", "text"]


def test_a_student_learns_from_the_prompt_that_was_asked(qwen, tmp_path):
    curate_zoom(qwen, [interleaved(boxes=[[0, 0, 0.1, 0.1]])], tmp_path, max_image_tokens=16)
    assert lines(tmp_path / "traces.jsonl")[0]["format_version"] == 2
    ((_, example),) = read_examples(tmp_path, DataOptions())
    (item,) = ProblemSet([interleaved()], DataOptions())
    problem, options = item.problem(None), tvc.Options(max_image_tokens=16)
    (learnt,) = sequences(qwen.family, example, problem.pictures(), options, Policy())
    asked = flatten(qwen.renderer(problem, options).prompt, qwen.family).content_ids.tolist()
    assert flatten(learnt.context, qwen.family).content_ids.tolist()[: len(asked)] == asked


def test_a_gold_with_points_and_a_decimal_comma_makes_another_ambiguous(tmp_path):
    (path := tmp_path / "a.tsv").write_text("question\tanswer\timage\nA?\t1.234,56\ta.png\nB?\t2,500\ta.png\n")
    with pytest.raises(tvc.InputError, match="decimal or a thousands comma"):
        ProblemSet(path, DataOptions())


def test_a_limit_keeps_whole_clusters_however_their_rows_are_ordered(tmp_path):
    problems, responses, _ = read_thrice([ROW | {"cluster": index % 3} for index in range(6)], tmp_path, limit=2)
    assert [each.id for each in problems] == [each.id for each in responses] == ["1", "4"]


def test_a_column_that_names_several_benchmarks_is_left_to_the_user():
    problems = ProblemSet([ROW | {"benchmark": name} for name in ("chartqa", "mathvision")], DataOptions())
    assert (problems.benchmark.name, "benchmark" in problems.unused_columns) == ("custom", True)


def test_a_traces_question_is_not_reworded_for_a_benchmark_that_nobody_named():
    ((_, example),) = read_examples([ROW | {"problem_version": "", "question_for_eval": "More?"}], DataOptions())
    assert example.question == "Sum?"


@pytest.mark.parametrize("own", [0, None, "https://example.com/a.png"])
def test_an_images_column_stands_for_whatever_a_part_holds(own):
    asked = {"role": "user", "content": [{"type": "image", "image": own}, {"type": "text", "text": "Why?"}]}
    row = {"messages": [asked, {"role": "assistant", "content": "So."}]}
    (_, named), (_, alone) = read_examples([row | {"images": ["a.png"]}, row], DataOptions())
    assert ([image.name for image in named.images], isinstance(alone, BadExample)) == (["a.png"], True)


def test_a_teacher_is_sent_no_sampling_that_was_not_asked_for():
    assert changed_sampling(tvc.Options(top_k=5).with_defaults()) == {"top_k": 5}
