import base64
import errno
import json
import logging
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from unittest.mock import Mock

import pytest
from files import lines, strokes, write_problems

from tvc import InputError
from tvc.cli.main import run
from tvc.core.images import load_picture
from tvc.core.storage import Journal
from tvc.data.source import DataOptions
from tvc.distill.options import TeacherOptions
from tvc.distill.run import distill
from tvc.engine.remote import endpoint
from tvc.grading.judge import JudgeOptions
from tvc.runs.chains import Lengths

ANY_LENGTH = Lengths(min_tokens=0)


def asked(request):
    """(the problem's number, the attempt)."""
    return int(re.search(r"<b>(\d+)", request["messages"][-1]["content"][-1]["text"])[1]), request.get("seed", 0)


def solve(request):
    """Even problems are right at once. Odd ones are right in attempts 2, 3 and 5, which have as many words."""
    number, attempt = asked(request)
    right = number % 2 == 0 or attempt in (2, 3, 5)
    return {"reasoning": " ".join(map(str, range(10 * attempt + 9))), "content": f"\\boxed{{{int(right)}}}"}


@pytest.fixture
def teach(server, tmp_path, monkeypatch):
    monkeypatch.setattr("tvc.engine.remote.client._FIRST_WAIT_S", 0.001)

    def teach(answer, count=2, out="run", lengths=ANY_LENGTH, judge=None, options=None, **teacher):
        server.answer = answer
        plan = TeacherOptions(teacher=server.url, teacher_model="any", **teacher)
        problems = write_problems(tmp_path, [1] * count)
        return distill(problems, tmp_path / out, teacher=plan, lengths=lengths, judge=judge, **options or {})

    return teach


def test_rejects_are_sampled_eight_times_and_filters_change_without_calls(teach, server, tmp_path):
    summary = teach(solve)
    assert (summary["kept"], summary["resampled"], summary["calls"], summary["prompt_tokens"]) == (2, 1, 10, 100)
    assert sorted((asked(request), request["temperature"]) for request in server.requests) == [
        ((0, 0), 0),
        ((1, 0), 0),
        *(((1, attempt), 1) for attempt in range(1, 9)),
    ]
    assert " 28\n</think>" in lines(tmp_path / "run/traces.jsonl")[1]["response"]

    summary = teach(solve, lengths=Lengths(min_tokens=35))
    assert (summary["kept"], summary["dropped"], summary["calls"]) == (1, {"too_short": 1}, 0)
    assert " 38\n</think>" in lines(tmp_path / "run/traces.jsonl")[0]["response"]


@pytest.mark.parametrize(
    "reply",
    [
        {"reasoning": "I see.", "content": "1"},
        {"reasoning_content": "I see.\n", "content": "\n\n1"},
        {"reasoning": "I see.", "reasoning_content": "I see.", "content": "1", "whole": True},
        {"content": "<think>I see.</think>1"},
        {"content": "I see.\n</think>\n1"},
    ],
)
def test_reasoning_in_any_field_gives_the_same_record_from_a_teacher_that_only_streams(teach, tmp_path, reply):
    teach(lambda request: reply if request["stream"] else {"status": 400}, count=1)
    assert lines(tmp_path / "run/traces.jsonl")[0]["response"] == "<think>\nI see.\n</think>\n\n1"


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"content": "\\boxed{1}", "finish_reason": "length"}, "truncated"),
        ({"content": "It is tall. " * 90 + "\\boxed{1}"}, "loop"),
        ({"content": "\\boxed{2}", "finish_reason": "eos"}, "wrong"),
        ({"reasoning": "\\boxed{1}", "content": ""}, "unanswered"),
    ],
)
def test_a_bad_reply_is_never_kept(teach, reply, reason):
    summary = teach(lambda _: reply)
    assert (summary["kept"], summary["dropped"], summary["identical_samples"]) == (0, {reason: 2}, 2)


def test_retry_after_is_honoured(teach):
    times = []

    def busy_twice(request):
        times.append(time.monotonic())
        return solve(request) if len(times) > 2 else {"status": 429, "headers": {"Retry-After": "0.3"}}

    assert teach(busy_twice, count=1)["kept"] == 1
    assert times[2] - times[0] >= 0.6


def test_exhausted_retries_stay_pending_for_the_next_run(teach):
    summary = teach(lambda request: {"status": 500} if asked(request) == (1, 4) else solve(request))
    assert (summary["kept"], summary["pending"], summary["complete"]) == (1, 1, False)
    summary = teach(solve)
    assert (summary["kept"], summary["calls"], summary["complete"]) == (2, 1, True)


@pytest.mark.parametrize("refusal", [{"status": 401}, {"status": 404}, {"status": 429, "code": "insufficient_quota"}])
def test_a_wrong_key_or_name_or_a_spent_quota_stops_new_calls_at_once(teach, server, refusal):
    summary = teach(lambda _: refusal, count=40, judge=JudgeOptions(concurrency=3))
    assert (summary["pending"], summary["complete"]) == (40, False)
    assert str(refusal["status"]) in summary["teacher_failure"]
    assert len(server.requests) <= 3


def test_rows_that_are_always_refused_never_block_the_others(teach):
    def picky(request):
        return {"status": 400} if 0 < asked(request)[0] < 30 else solve(request)

    teach(picky, count=1)
    summary = teach(picky, count=34, judge=JudgeOptions(concurrency=1))
    assert (summary["kept"], summary["pending"]) == (5, 29)


def test_equal_rows_are_paid_for_once(server, tmp_path):
    write_problems(tmp_path, [])
    rows, server.answer = [{"question": "<b>0", "image": tmp_path / "0.png", "answer": 1}] * 3, solve
    teacher = TeacherOptions(teacher=server.url, teacher_model="any")
    summary = distill(rows, tmp_path / "run", teacher=teacher, lengths=ANY_LENGTH)
    assert (summary["calls"], summary["kept"]) == (1, 3)


def test_a_full_disk_stops_new_calls_at_once(teach, server, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Journal, "append", full)
    with pytest.raises(OSError, match="No space"):
        teach(solve, count=40, judge=JudgeOptions(concurrency=3))
    assert len(server.requests) <= 3


def test_max_calls_is_a_hard_limit_and_a_changed_setting_is_refused(teach, server):
    assert teach(solve, count=6, max_calls=8)["pending"] == 3
    assert len(server.requests) == 8
    with pytest.raises(InputError, match=r"temperature 0\.0, not 0\.7"):
        teach(solve, count=6, options={"temperature": 0.7})
    assert teach(solve, count=6)["kept"] == 6
    assert len(server.requests) == 6 + 3 * 8


def test_a_failed_judge_causes_no_paid_samples(teach, server):
    judge = JudgeOptions(judge=server.url, judge_model="judge")
    summary = teach(
        lambda request: {"status": 404} if request["model"] == "judge" else {"content": "Unity."}, judge=judge
    )
    assert (summary["calls"], summary["pending"]) == (2, 2)
    summary = teach(lambda _: {"content": "CORRECT"}, judge=judge)
    assert (summary["calls"], summary["kept"]) == (0, 2)


def test_the_teacher_sees_transparency_on_white_and_its_key_stays_off_the_disk(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TVC_TEACHER_API_KEY", "secret")
    problems, server.answer = write_problems(tmp_path, [1]), solve
    strokes("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)).save(tmp_path / "0.png")
    assert (
        run(["distill", str(problems), "--teacher", server.url, "--teacher-model", "m", "--out", f"{tmp_path}/r"]) == 0
    )
    (request,) = server.requests
    sent = base64.b64decode(request["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2])
    assert sent[25] == 2  # a PNG without transparency
    assert load_picture(sent) == load_picture(strokes("RGB", "white", "black"))
    assert request["authorization"] == "Bearer secret"
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "r").iterdir())


def test_errors_cut_streams_and_three_kills_change_nothing_and_repeat_no_finished_call(teach, server, tmp_path):
    teach(solve, count=24, out="undisturbed")
    tries, journal = Counter(), tmp_path / "disturbed/replies.jsonl"
    troubles = [
        {"status": 429, "headers": {"Retry-After": "0"}},
        {"status": 500},
        {"cut": "connection"},
        {"cut": "early"},
    ]

    def unreliable(request):
        tries[asked(request)] += 1
        time.sleep(0.02)
        trouble = sum(asked(request)) % 12
        return solve(request) | (troubles[trouble] if tries[asked(request)] == 1 and trouble < 4 else {})

    def stored():
        whole = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return {(int(record["id"]), int(record["task"])) for record in map(json.loads, whole)}

    server.answer = unreliable
    command = [sys.executable, "-m", "tvc", "distill", tmp_path / "problems.jsonl", "--out", journal.parent]
    command += ["--teacher", server.url, "--teacher-model", "any", "--min-tokens", "0"]
    for kill_after in (10, 40, 80, None):
        finished = stored()
        server.requests.clear()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while kill_after and len(stored()) < kill_after:
            assert process.poll() is None
            time.sleep(0.01)
        if kill_after:
            process.kill()
        assert process.wait() == (-9 if kill_after else 0)
        assert finished.isdisjoint(map(asked, server.requests))
        time.sleep(0.1)  # requests that were on their way
    assert len(lines(journal)) == 24 + 12 * 8
    assert (journal.parent / "traces.jsonl").read_text() == (tmp_path / "undisturbed/traces.jsonl").read_text()


def test_a_local_teacher_gives_what_ask_gives(qwen, tmp_path):
    summary = distill(write_problems(tmp_path, [1]), tmp_path / "run", model=qwen, max_new_tokens=12)
    replies = {int(record["task"]): record["text"] for record in lines(tmp_path / "run/replies.jsonl")}
    options = {"policy": "none", "max_new_tokens": 12}
    samples = qwen.ask(tmp_path / "0.png", "Is <b>0</b>?", samples=9, temperature=1, **options)
    expected = [qwen.ask(tmp_path / "0.png", "Is <b>0</b>?", **options), *samples[1:]]
    assert [replies[attempt] for attempt in range(9)] == [endpoint.with_thinking("", each.text) for each in expected]
    assert summary["dropped"] == {"truncated": 1}


def test_a_teacher_that_refuses_max_tokens_and_a_temperature_is_asked_in_its_own_terms(teach, server):
    def reasoner(request):
        if "max_tokens" in request:
            return {"status": 400, "message": "Unsupported parameter: 'max_tokens' is not supported with this model."}
        if request.get("temperature", 1) != 1:
            return {"status": 400, "message": "Unsupported value: 'temperature' does not support 0 with this model."}
        return solve({"temperature": 0} | request)

    summary = teach(reasoner)
    assert (summary["kept"], summary["complete"]) == (2, True)
    assert server.requests[-1]["max_completion_tokens"] == server.requests[0]["max_tokens"]


def test_samples_escape_a_checkpoints_top_k_on_a_server_that_knows_the_field(teach, server):
    assert teach(solve)["kept"] == 2
    assert {(each.get("top_k"), each.get("top_p")) for each in server.requests} == {(None, None), (-1, 1)}

    def strict(request):
        return {"status": 400, "message": "Unrecognized argument: top_k"} if "top_k" in request else solve(request)

    summary = teach(strict, out="strict")
    assert (summary["kept"], summary["complete"]) == (2, True)


def test_openais_account_settings_reach_no_other_server(teach, server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_API_KEY", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    assert teach(solve, count=1)["kept"] == 1
    assert "private" not in str(server.requests)


def test_a_near_miss_is_not_taught_although_anls_gives_it_a_score(server, tmp_path):
    server.answer = lambda _: {"reasoning": "It is on the page.", "content": "\\boxed{1990}"}
    plan = TeacherOptions(teacher=server.url, teacher_model="any", samples=0)
    settings = {"teacher": plan, "lengths": ANY_LENGTH, "data": DataOptions(metric="anls")}
    summary = distill(write_problems(tmp_path, ["1998", "1990"]), tmp_path / "run", **settings)
    assert (summary["kept"], summary["dropped"]) == (1, {"wrong": 1})


def test_the_teacher_has_room_for_the_longest_chain_and_its_prompt_is_not_stored(teach, server, tmp_path):
    teach(solve, count=1, lengths=Lengths(min_tokens=0, max_tokens=16_000), options={"prompt": "reason"})
    assert server.requests[0]["max_tokens"] == 16_000
    assert lines(tmp_path / "run/traces.jsonl")[0]["question"] == "Is <b>0</b>?"


def test_a_local_models_flags_are_refused_beside_a_server(server, tmp_path, capsys):
    flags = ["--teacher", server.url, "--teacher-model", "any", "--thinking", "off", "--out", str(tmp_path / "run")]
    assert run(["distill", str(write_problems(tmp_path, [1])), *flags]) == 2
    assert "--thinking" in capsys.readouterr().err


def test_a_higher_limit_asks_again_for_what_was_cut_off(teach, server):
    def answer(request):
        return {"content": "\\boxed{1}", "finish_reason": "stop" if request["max_tokens"] > 9000 else "length"}

    limits = (8000, 8000, 12_000)
    summaries = [teach(answer, 1, samples=0, lengths=Lengths(min_tokens=0, max_tokens=most)) for most in limits]
    assert [(each["calls"], each["kept"]) for each in summaries] == [(1, 0), (0, 0), (1, 1)]


def test_the_first_interrupt_says_what_it_waits_for_and_the_second_exits(server, tmp_path):
    released = threading.Event()
    server.answer = lambda _: released.wait(60) and {"content": "1"}
    command = [sys.executable, "-m", "tvc", "distill", write_problems(tmp_path, "1"), "--out", tmp_path / "run"]
    with subprocess.Popen(
        [*command, "--teacher", server.url, "--teacher-model", "any"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background ignores it
    ) as job:
        while not server.requests:
            time.sleep(0.01)
        job.send_signal(signal.SIGINT)
        assert any("Waiting for 1 calls" in line for line in job.stderr)
        job.send_signal(signal.SIGINT)
        assert (job.wait(20), "Traceback" in job.stderr.read()) == (1, False)
    released.set()


def test_a_second_interrupt_leaves_the_calls_however_soon_it_comes(monkeypatch):
    started, released, finished = threading.Event(), threading.Event(), []

    def work(_):
        started.set()
        finished.append(released.wait(10))

    def items():
        yield 1
        started.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(logging.getLogger("tvc"), "warning", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        endpoint.Endpoint("teacher", "http://127.0.0.1:1/v1", "any").each(work, items(), 1)
    assert not finished
    released.set()
