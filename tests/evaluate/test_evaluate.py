import base64
import io
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from files import jsonl, lines, write_problems
from oracle import noise_image

import tvc
from tvc import InputError
from tvc.cli.main import run
from tvc.data.source import DataOptions
from tvc.engine import local
from tvc.evaluate.run import evaluate
from tvc.evaluate.saved import compare, grade
from tvc.grading.judge import JudgeOptions
from tvc.runs.folder import RunFolder
from tvc.runs.runner import Runner

LOOKING = "when=every:3,max_looks=1"


@pytest.fixture
def problems(tmp_path):
    return write_problems(tmp_path, [2] * 9 + [1] + [3] * 2)


@pytest.fixture
def swayed(qwen, monkeypatch):
    """A real engine whose model answers 1, or 2 once it has looked again."""
    texts = [qwen.family.chat.encode(f"<script>. So. The answer is {answer}.") for answer in (1, 2)]

    def speak(generation):
        looked = len(generation.views) > 1
        already = len(generation.request.context[3]) if looked else 0
        remaining = texts[looked][already + len(generation.continuation.ids) :]
        return remaining[0] if remaining else min(qwen.family.stop_ids)

    monkeypatch.setattr(local, "sample", lambda _, generations, __: torch.tensor(list(map(speak, generations))))
    return qwen


def test_policies_are_scored_paired_and_reported(swayed, problems, tmp_path):
    summary = evaluate(swayed, problems, tmp_path / "run", policies=["none", LOOKING, "auto"])
    plain, looking, idle = summary["policies"]
    assert (plain["n"], plain["score"], plain["looked"]) == (12, pytest.approx(100 / 12), 0)
    assert (looking["score"], looking["looked"]) == (75, 1)
    assert (looking["difference"]["won"], looking["difference"]["lost"]) == (9, 1)
    assert looking["difference"]["p_value"] == pytest.approx(22 / 1024)
    assert (idle["tested"], idle["difference"]) == (False, None)
    assert "better than none" in summary["findings"][0]
    assert "not tested" in summary["findings"][1]
    assert len(lines(tmp_path / "run/results.jsonl")) == 36
    assert grade(tmp_path / "run")["policies"] == summary["policies"]


def test_the_report_shows_flips_in_a_browser_and_text_stays_text(swayed, problems, tmp_path, open_page):
    evaluate(swayed, problems, tmp_path / "run", policies=["none", LOOKING])
    page = open_page(tmp_path / "run/report.html")
    assert page.locator("summary").all_inner_texts() == [f"{LOOKING} won 9", f"{LOOKING} lost 1"]
    assert "<script>. " in page.locator(".case").first.inner_text()
    assert "Is <b>0</b>?" in page.locator(".case").first.inner_text()
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.get_by_role("img", name="Picture 1 of problem").count() == 9  # those of the open section
    assert page.locator(".look i").first.inner_text() == "Let me see the image again:"
    page.set_viewport_size({"width": 360, "height": 700})
    score = page.locator("td b").first.bounding_box()
    assert score["x"] + score["width"] < 360


def test_every_problem_can_be_read_with_each_policys_reply_and_crops(qwen, problems, tmp_path, open_page, monkeypatch):
    monkeypatch.setattr("tvc.evaluate.report.PROBLEMS_A_PAGE", 8)
    summary = evaluate(
        qwen, problems, tmp_path / "run", policies=["none", "zoom,select=random:2", "contrast"], max_new_tokens=2
    )
    page = open_page(tmp_path / "run/report.html")
    page.locator("nav a").last.click()
    cases = page.locator(".case")
    assert cases.count() == (summary["policies"][0]["n"] - 1) % 8 + 1
    assert (cases.first.locator(".reply").count(), cases.first.locator("rect").count()) == (3, 2)


def test_policies_share_the_encoder_and_the_thought_before_the_look_and_match_ask(folder, problems, tmp_path):
    model, policies = (
        tvc.load(folder, device="cpu"),
        ["none", "paper", "paper,place=append", "when=every:40,max_looks=1"],
    )
    evaluate(model, problems, tmp_path / "run", policies=policies, max_new_tokens=90, data=DataOptions(limit=3))
    results = lines(tmp_path / "run/results.jsonl")
    after_looks = sum(90 - look["token_index"] for result in results for look in result["looks"])
    assert model.engine.features.encoded == 3
    assert model.engine.work.sampled == 3 * 90 + after_looks
    for result in results:
        image = tmp_path / f"{result['id']}.png"
        assert (
            result["response"] == model.ask(image, result["question"], policy=result["policy"], max_new_tokens=90).text
        )


def test_a_run_grows_without_repeating_anything(swayed, problems, tmp_path):
    evaluate(swayed, problems, tmp_path / "run", policies=["none"], data=DataOptions(limit=5))
    evaluate(swayed, problems, tmp_path / "run", policies=["none", LOOKING])
    assert len(lines(tmp_path / "run/traces.jsonl")) == 24
    steps = swayed.engine.work.steps
    write_problems(tmp_path, [1] * 12)
    assert evaluate(swayed, problems, tmp_path / "run", policies=["none", LOOKING])["policies"][0]["score"] == 100
    assert swayed.engine.work.steps == steps


def test_a_changed_image_is_answered_again(swayed, problems, tmp_path):
    evaluate(swayed, problems, tmp_path / "run", policies=["none"])
    noise_image(9).save(tmp_path / "0.png")
    evaluate(swayed, problems, tmp_path / "run", policies=["none"])
    assert len(lines(tmp_path / "run/traces.jsonl")) == 12 + 4
    assert len(lines(tmp_path / "run/results.jsonl")) == 12


def test_runs_that_differ_never_mix(swayed, folders, problems, tmp_path):
    evaluate(swayed, problems, out := tmp_path / "run", policies=["none", "periodic"])
    before = (out / "results.jsonl").read_bytes()
    (tmp_path / "other.jsonl").write_text('{"question": "Q", "image": "0.png", "answer": 1}')
    with pytest.raises(InputError, match=r"temperature 0\.0, not 1"):
        evaluate(swayed, problems, out, temperature=1)
    with pytest.raises(InputError, match="model 'local@"):
        evaluate(tvc.load(folders["idefics3"]), problems, out)
    with pytest.raises(InputError, match="other problems"):
        evaluate(swayed, tmp_path / "other.jsonl", out)
    with pytest.raises(InputError, match="holds other files"):
        evaluate(swayed, problems, tmp_path)
    with RunFolder(tmp_path / "busy", "eval", {}), pytest.raises(InputError, match="Another run"):
        evaluate(swayed, problems, tmp_path / "busy")
    assert (out / "results.jsonl").read_bytes() == before


def test_unreadable_images_are_counted_and_the_rest_runs(folders, problems, tmp_path, capsys):
    (tmp_path / "0.png").write_bytes(b"broken")
    (tmp_path / "1.png").unlink()
    command = ["eval", str(problems), "--out", str(tmp_path / "run"), "--model", str(folders["idefics3"]), "--json"]
    assert run([*command, "--max-new-tokens", "4"]) == 1
    captured = capsys.readouterr()
    summary = json.loads(captured.out)
    assert (len(summary["failed"]), summary["policies"][0]["n"], summary["policies"][0]["truncated"]) == (8, 4, 4)
    assert "8 of the problems could not run" in captured.err
    assert "Incomplete" in (tmp_path / "run/report.html").read_text()
    write_problems(tmp_path, [1] * 12)
    assert run([*command, "--max-new-tokens", "4"]) == 0


def test_a_bad_row_is_named_before_the_model_is_looked_for(problems, tmp_path, capsys):
    problems.write_text(problems.read_text() + "{oops\n")
    assert run(["eval", str(problems), "--out", str(tmp_path / "run"), "--model", "./nowhere", "--limit", "1"]) == 2
    assert "line 13" in capsys.readouterr().err


def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(folders, qwen, tmp_path):
    problems, journal = write_problems(tmp_path, range(60)), tmp_path / "killed/traces.jsonl"
    options = ["--model", folders["qwen2_vl"], "--device", "cpu", "--max-batch", "2", "--policy", "paper"]
    command = [
        sys.executable,
        "-m",
        "tvc",
        "eval",
        problems,
        "--out",
        journal.parent,
        *options,
        "--max-new-tokens",
        "150",
    ]
    process = subprocess.Popen(command)
    while not journal.exists() or journal.read_text().count("\n") < 5:
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    finished = journal.read_text().rpartition("\n")[0]
    assert finished.count("\n") < 59
    journal.write_text(finished + '\n{"id": "half a li')
    for name in ("killed", "unbroken"):
        evaluate(qwen, problems, tmp_path / name, policies=["paper"], max_new_tokens=150)
    assert journal.read_text().startswith(finished)
    assert len(lines(journal)) == 60
    assert lines(tmp_path / "killed/results.jsonl") == lines(tmp_path / "unbroken/results.jsonl")


def test_compare_pairs_a_run_with_another_tools_responses(swayed, problems, tmp_path):
    evaluate(swayed, problems, tmp_path / "run", policies=["none"])
    rows = [{"id": f"custom/other/{n}", "gold": 2, "response": "2"} for n in range(8)]
    (tmp_path / "other.jsonl").write_text(jsonl(rows))
    difference = compare([tmp_path / "run", tmp_path / "other.jsonl"])["policies"][1]["difference"]
    assert (difference["n"], difference["value"], difference["significant"]) == (8, 100, True)
    (tmp_path / "other.jsonl").write_text(jsonl([{"id": 0, "gold": 7, "response": "7"}]))
    with pytest.raises(InputError, match="another gold"):
        compare([tmp_path / "run", tmp_path / "other.jsonl"])


def test_grade_needs_three_columns_and_ignores_other_verdicts(tmp_path, capsys):
    rows = [
        {"id": n, "gold": "C", "response": text, "official_correct": True, "correct": True}
        for n, text in enumerate(["", None, "C"])
    ]
    (path := tmp_path / "responses.jsonl").write_text(jsonl(rows))
    assert run(["grade", str(path), "--out", str(tmp_path / "out.jsonl"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["n"], summary["score"], summary["unanswered"]) == (3, pytest.approx(100 / 3), 2)
    assert [(row["id"], row["extracted"], row["correct"]) for row in lines(tmp_path / "out.jsonl")] == [
        ("0", None, False),
        ("1", None, False),
        ("2", "C", True),
    ]
    assert run(["grade", str(path), "--out", str(path)]) == 2
    assert lines(path) == rows
    path.write_text(jsonl([*rows, rows[0] | {"gold": "D"}]))
    assert run(["grade", str(path)]) == 2
    assert "different problems under the id '0'" in capsys.readouterr().err


def test_dynamath_scores_the_worst_case_over_variants_from_given_verdicts(tmp_path):
    rows = [{"id": f"{seed}-{variant}", "ok": seed == 0 or variant > 1} for seed in range(4) for variant in range(10)]
    (tmp_path / "verdicts.jsonl").write_text(jsonl(rows))
    summary = grade(tmp_path / "verdicts.jsonl", data=DataOptions(benchmark="dynamath", columns="correct=ok"))
    assert (summary["score"], summary["average"]["score"]) == (25, 85)


def judged(request):
    return json.loads(request["messages"][1]["content"])["response"]


def test_a_judge_gets_only_open_cases_and_its_failure_gives_no_score(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another-providers-key")
    monkeypatch.setenv("TVC_JUDGE_API_KEY", "secret")
    rows = [
        {"id": n, "gold": "dog", "response": text} for n, text in enumerate(["dog", "", "puppy", "kitten", "hound"])
    ]
    (path := tmp_path / "responses.jsonl").write_text(jsonl(rows))
    command = ["grade", str(path), "--out", str(tmp_path / "out.jsonl"), "--json", "--concurrency", "1"]
    command += ["--judge", server.url, "--judge-model", "any"]

    verdicts = {"puppy": {"content": "CORRECT"}, "kitten": {"content": "Correct or not, who knows"}}
    server.answer = lambda request: verdicts.get(judged(request), {"status": 404})
    assert run(command) == 1
    summary = json.loads(capsys.readouterr().out)
    assert (summary["score"], summary["ungraded"], summary["complete"]) == (None, 2, False)
    assert [row["correct"] for row in lines(tmp_path / "out.jsonl")] == [True, False, True, None, None]

    server.requests.clear()
    server.answer = lambda request: {"content": "INCORRECT" if judged(request) == "kitten" else "**Correct**."}
    assert run(command) == 0
    assert json.loads(capsys.readouterr().out)["score"] == 60
    assert [(judged(request), request["authorization"]) for request in server.requests] == [
        ("kitten", "Bearer secret"),
        ("hound", "Bearer secret"),
    ]
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())


def test_an_evaluation_whose_judge_failed_is_incomplete_until_run_again(swayed, server, tmp_path):
    problems, options = write_problems(tmp_path, ["unity", "a pair"]), JudgeOptions(judge=server.url, judge_model="any")
    server.answer = lambda _: {"status": 404}
    assert not evaluate(swayed, problems, tmp_path / "run", policies=["none", "periodic"], judge=options)["complete"]
    assert "Incomplete" in (tmp_path / "run/report.html").read_text()
    server.answer = lambda _: {"content": "CORRECT"}
    assert evaluate(swayed, problems, tmp_path / "run", judge=options)["policies"][0]["score"] == 100
    assert len(lines(tmp_path / "run/traces.jsonl")) == 4


def test_a_moved_model_and_a_moved_run_still_resume(folders, qwen, problems, tmp_path):
    evaluate(qwen, problems, tmp_path / "run", max_new_tokens=2)
    moved = tvc.load(shutil.copytree(folders["qwen2_vl"], tmp_path / "moved"), device="cpu")
    evaluate(moved, problems, (tmp_path / "run").rename(tmp_path / "renamed"), max_new_tokens=2)
    assert moved.engine.work.steps == 0


@pytest.mark.parametrize(
    ("said", "score"),
    [
        ("1. It says puppy.\n2. That differs.\nINCORRECT", 0),
        ("1", 100),
        ("Correct: dog. So it is incorrect", None),
        ("Yes, it commits to one answer, but that differs from the gold.", None),
    ],
)
def test_a_judge_that_explains_itself_is_not_misread(server, tmp_path, capsys, said, score):
    (path := tmp_path / "responses.jsonl").write_text(jsonl([{"id": 1, "gold": "dog", "response": "puppy"}]))
    server.answer = lambda _: {"content": said}
    run(["grade", str(path), "--json", "--judge", server.url, "--judge-model", "any"])
    assert json.loads(capsys.readouterr().out)["score"] == score


def test_a_cmyk_jpeg_in_base64_is_scored(swayed, tmp_path):
    noise_image(0, (60, 60)).convert("CMYK").save(content := io.BytesIO(), "JPEG")
    rows = [{"question": "How many?", "image": base64.b64encode(content.getvalue()).decode(), "answer": 1}]
    assert evaluate(swayed, rows, tmp_path / "out", policies=["none"])["policies"][0]["score"] == 100


def test_an_image_that_the_encoder_cannot_take_fails_only_its_problems(swayed, problems, tmp_path, monkeypatch):
    noise_image(99, (300, 30)).save(tmp_path / "1.png")
    encode = swayed.family.encode

    def short_of_memory(encoder, pixels, grid):
        if grid.width > 3 * grid.height:
            raise MemoryError
        return encode(encoder, pixels, grid)

    monkeypatch.setattr(swayed.family, "encode", short_of_memory)
    summary = evaluate(swayed, problems, tmp_path / "out", policies=["none"])
    assert (summary["policies"][0]["n"], len(summary["failed"])) == (8, 4)
    assert "could not be encoded (MemoryError)" in summary["failed"][0]["error"]
    assert run(["grade", str(tmp_path / "out")]) == 1


def test_compare_grades_again_under_another_metric(qwen, tmp_path, script):
    script(qwen, "1990")
    evaluate(qwen, write_problems(tmp_path, ["1998"]), tmp_path / "run", policies=["none", "paper"])
    scores = [
        compare([tmp_path / "run"], data=DataOptions(metric=name))["policies"][0]["score"] for name in (None, "anls")
    ]
    assert scores == [0, 75]


def test_rows_and_turns_of_the_wrong_kind_are_named(qwen, tmp_path):
    with pytest.raises(InputError, match="Row 0 is a tuple"):
        evaluate(qwen, [(None, "Why?")], tmp_path / "run")
    for turn in ({"role": "user", "content": "Hello."}, tvc.Turn("human", "Hello.")):
        with pytest.raises(InputError, match=r"give a tvc\.Turn"):
            tvc.Problem("Why?", history=[turn])


def test_a_run_that_enlarged_its_images_resumes_only_so(folders, problems, tmp_path):
    def start(enlarge):
        model = tvc.load(folders["idefics3"], enlarge=enlarge)
        return evaluate(model, problems, tmp_path / "run", policies=["none"], max_new_tokens=2)

    first, settings = start("on"), tmp_path / "run/settings.json"
    stored = json.loads(settings.read_text())
    del stored["fixed"]["enlarge"]  # as earlier releases wrote it
    settings.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="enlarge"):
        start("auto")
    assert start("on") == first


def test_a_reply_is_paired_with_what_it_answered_whatever_happens_to_the_files(qwen, tmp_path, monkeypatch):
    for seed in range(3):
        noise_image(seed, (60, 60)).save(tmp_path / f"{seed}.png")
    rows = ["question,image,answer", *(f"Is it {seed}?,{seed}.png,{seed}" for seed in range(3))]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    describe = Runner.describe

    def meddle(*given, **details):
        (tmp_path / "rows.csv").write_text("\n".join(rows[:1] + rows[2:]))
        noise_image(9, (60, 60)).save(tmp_path / "2.png")
        describe(*given, **details)

    monkeypatch.setattr(Runner, "describe", meddle)
    summary = evaluate(qwen, tmp_path / "rows.csv", tmp_path / "run", policies=["none"], max_new_tokens=9)
    replies = [qwen.ask(tmp_path / f"{seed}.png", f"Is it {seed}?", max_new_tokens=9).text for seed in range(2)]
    assert [(row["gold"], row["response"]) for row in lines(tmp_path / "run/results.jsonl")] == list(
        zip("01", replies, strict=True)
    )
    assert "changed while the job ran" in summary["failed"][0]["error"]


def test_several_data_sets_get_a_folder_each_and_an_unweighted_mean(folders, qwen, script, tmp_path, capsys):
    script(qwen, "1")
    files = []
    for name, answers in (("small", "1"), ("large", "1222")):
        (tmp_path / name).mkdir()
        files.append(str(write_problems(tmp_path / name, answers)))
    flags = ["--model", str(folders["qwen2_vl"]), "--policy", "none", "--out", str(tmp_path / "run"), "--json"]
    assert run(["eval", *files, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == {"none": 62.5}
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["eval-large", "eval-small"]
