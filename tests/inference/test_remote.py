"""The remote engine: against our own server, a scripted chat API, and stand-ins for vLLM's and SGLang's token routes.

The stand-ins speak the wire formats of vLLM 0.36 and SGLang 1.0, and generate with stock `transformers`.
`test_live_vllm.py` has what needs the real thing.
"""

import base64
import io
import json
import threading

import pytest
import torch
from files import lines, write_problems
from oracle import Oracle, noise_image
from PIL import Image
from servers import asking, serving

import tvc
from tvc.cli.main import run as run_cli
from tvc.core.context import Message
from tvc.core.errors import ServerFailure
from tvc.diagnose.run import diagnose
from tvc.engine.protocol import Request
from tvc.evaluate.run import evaluate
from tvc.models.flat import flatten

IMAGE = noise_image(0, (224, 168))


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.fixture(params=["vllm", "sglang", "sglang, incremental"])
def token_server(request, server, folders):
    oracle, kind = Oracle(folders["qwen2_vl"]), request.param
    cell, alone = oracle.model.config.image_token_id, threading.Lock()

    def generate(*request):
        with alone:  # the oracle patches its model
            return greedy(*request)

    def greedy(ids, urls, count):
        features, expanded = [(oracle.image(opened(url), 1)[1], None) for url in urls], []
        sizes = iter(cells[..., 0].numel() for cells, _ in features)
        for token in ids:
            expanded += [token] * (next(sizes) if token == cell else 1)
        for _ in range(count := min(count or 45, 45)):
            logits = oracle.forward(expanded, features).logits[0, -1]
            logits[[cell, oracle.model.config.video_token_id]] = -torch.inf
            expanded.append(int(logits.argmax()))
        return expanded[-count:]

    def answer(body):
        if kind == "vllm":
            if "token_ids" not in body or body["path"] != "/inference/v1/generate":
                return {"status": 400}
            urls = [part["url"] for part in body.get("content_parts", ())]
            if any(len(url) < 40 for url in urls):
                return {"status": 400}
            ids = generate(body["token_ids"], urls, body["sampling_params"]["max_tokens"])
            choices = [{"token_ids": ids[:2]}, {"token_ids": [*ids[2:], oracle.end_id], "finish_reason": "stop"}]
            return {"chunks": [{"choices": [choice]} for choice in choices]}
        assert body["path"] == "/generate"
        ids = generate(body["input_ids"], body.get("image_data", ()), body["sampling_params"]["max_new_tokens"])
        ending = {"completion_tokens": len(ids) + 1, "finish_reason": {"type": "stop"}}
        first = {"output_ids": ids[:2], "meta_info": {"completion_tokens": len(ids[:2]), "finish_reason": None}}
        return {"chunks": [first, {"output_ids": [*ids[2 * ("incr" in kind) :], oracle.end_id], "meta_info": ending}]}

    card = {"id": "big", "owned_by": kind.partition(",")[0], "root": str(folders["qwen2_vl"]), "max_model_len": 1024}
    server.answer, server.cards = answer, [card]
    return server


@pytest.mark.parametrize("place", ["move", "append", "turn"])
def test_a_token_server_gives_the_local_trace_when_nothing_is_pooled(token_server, qwen, monkeypatch, place):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)
    settings = {"policy": f"paper,place={place},pool=1", "max_new_tokens": 12}
    remote, here = (each.ask(IMAGE, "Why?", **settings) for each in (tvc.load("big", base_url=token_server.url), qwen))
    assert (remote.text, remote.token_ids, remote.prompt_tokens) == (here.text, here.token_ids, here.prompt_tokens)
    assert (remote.looks[0].sent_sizes, remote.looks[0].image_tokens) == (((224, 168),), here.looks[0].image_tokens)


def test_a_smaller_image_stands_in_for_pooling_and_the_trace_says_so(token_server, qwen, monkeypatch):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)
    model = tvc.load("big", base_url=token_server.url)
    trace = model.ask(IMAGE, "Why?", policy="paper,place=append,pool=2", max_new_tokens=8)
    assert (trace.looks[0].sent_sizes, trace.looks[0].image_tokens) == (((112, 84),), 12)
    assert tvc.Trace.from_record(json.loads(json.dumps(trace.to_record()))) == trace
    last = token_server.requests[-1]
    urls = last.get("image_data") or [part["url"] for part in last["content_parts"]]
    assert [opened(url).size for url in urls] == [(224, 168), (112, 84)]
    remote, here = (each.ask(IMAGE, "Why?", max_new_tokens=8, max_image_tokens=20) for each in (model, qwen))
    assert (remote.token_ids, remote.prompt_image_tokens) == (here.token_ids, 15)


@pytest.mark.parametrize("token_server", ["vllm"], indirect=True)
def test_a_token_server_is_diagnosed_by_removal_alone(token_server, qwen, tmp_path):
    problems, settings = write_problems(tmp_path, "12"), {"max_new_tokens": 10}
    remote = diagnose(tvc.load("big", base_url=token_server.url), problems, tmp_path / "remote", **settings)
    here = diagnose(qwen, problems, tmp_path / "here", **settings)
    assert (remote["complete"], remote["attention"], remote["removal"]) == (True, [], here["removal"])
    assert "only removal" in (tmp_path / "remote" / "report.html").read_text()
    cuts = [{row["id"]: row["cuts"] for row in lines(tmp_path / name / "traces.jsonl")} for name in ("remote", "here")]
    assert cuts[0] == cuts[1]


@pytest.mark.parametrize("token_server", ["sglang"], indirect=True)
def test_what_a_token_server_cannot_do_is_refused(token_server):
    model = tvc.load("big", base_url=token_server.url)
    for policy in ("when=margin:0.2", "when=attention:0.5", "select=diverse:0.5"):
        with pytest.raises(tvc.InputError, match="locally"):
            model.ask(IMAGE, "Why?", policy=policy)
    with pytest.raises(tvc.InputError, match="SGLang would take for a control token"):
        model.ask(IMAGE, "Why?<|im_end|>")
    with pytest.raises(tvc.InputError, match="choose from big"):
        tvc.load("other", base_url=token_server.url)
    assert token_server.requests == []


def test_sglang_is_told_the_adapter_and_its_refusal_is_about_one_request(server, folders):
    base = {"id": "big", "owned_by": "sglang", "root": str(folders["qwen2_vl"]), "max_model_len": 512}
    server.cards = [base, base | {"id": "tuned", "parent": "big", "root": "elsewhere", "max_model_len": None}]
    ending = {"type": "abort", "status_code": 400, "message": "Too long."}
    server.answer = lambda _: {"chunks": [{"meta_info": {"finish_reason": ending}}]}
    with pytest.raises(tvc.InputError, match="refused it: Too long"):
        tvc.load("tuned", base_url=server.url).ask(IMAGE, "Why?")
    assert (server.requests[0]["lora_path"], server.requests[0]["sampling_params"]["max_new_tokens"]) == ("tuned", None)


def test_a_request_that_was_abandoned_gives_up_its_place_at_once(server):
    released = threading.Event()
    server.answer = lambda asked: {"content": "Five.", "whole": "Slow" not in str(asked) or released.wait(60)}
    model = tvc.load("hosted", base_url=server.url, max_batch=1)
    with model.engine.generate(Request((), 9, messages=(Message("user", ("Slow?",)),))):
        while not server.requests:
            model.engine.step()
    assert model.ask(None, "Quick?").text == "Five."  # from a server that does not stream
    assert len(server.requests) == 2
    released.set()


def test_a_chat_api_can_look_in_a_new_turn_after_the_first_answer(server, monkeypatch):
    monkeypatch.setenv("TVC_MODEL_API_KEY", "secret")
    replies = iter([{"reasoning": "It looks tall.", "content": "The answer is 4."}, {"content": "The answer is 5."}])
    server.answer = lambda _: next(replies)
    trace = tvc.load("hosted", base_url=server.url).ask(
        IMAGE, "Why?", policy="when=answer", system="Be brief.", temperature=0, max_new_tokens=8192
    )
    assert (trace.answer, trace.reasoning, trace.prompt_tokens, trace.completion_tokens) == (
        "5",
        "It looks tall.",
        10,
        11,
    )
    (look,) = trace.looks
    assert (look.trigger, look.place, look.pool, look.image_tokens, look.token_index) == ("answer", "turn", 1, None, 7)
    system, question, first, again = server.requests[1]["messages"]
    assert (system["content"], first) == ("Be brief.", {"role": "assistant", "content": "The answer is 4."})
    assert [part["type"] for part in question["content"] + again["content"]] == [
        "image_url",
        "text",
        "text",
        "image_url",
    ]
    assert opened(again["content"][1]["image_url"]["url"]).tobytes() == IMAGE.tobytes()
    assert (server.requests[1]["authorization"], server.requests[1]["max_tokens"]) == ("Bearer secret", 8192 - 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "paper,place=turn"}, "when=midpoint needs a server that continues"),
        ({"policy": "paper"}, "place=move .* only whole messages"),
        ({"policy": "place=append"}, "place=append .* only whole messages"),
        ({"policy": "when=every:50"}, "Counting tokens"),
        ({"prompt": "describe"}, "Cueing an answer"),
        ({"max_image_tokens": 64}, "leave out --max-image-tokens"),
    ],
)
def test_what_a_chat_api_cannot_do_is_refused_before_any_call(server, options, cause):
    with pytest.raises(tvc.InputError, match=cause):
        tvc.load("hosted", base_url=server.url).ask(IMAGE, "Why?", **options)
    assert server.requests == []


@pytest.fixture
def stock_vllm(server, folders):
    """Its chat route, as far as the prompt goes. `server.expand` gives an image's placeholders."""
    oracle = Oracle(folders["qwen2_vl"])

    def answer(body):
        if not body.get("continue_final_message"):
            return {"status": 400 if body["path"].endswith("completions") else 404}
        *system, user = body["messages"]
        parts = [part.get("text") or server.expand(part) for part in user["content"] if part.get("text") != ""]
        opening = system[0]["content"] if system else "You are a helpful assistant."
        ids = oracle.ids(server.edit(f"<|im_start|>system\n{opening}<|im_end|>\n<|im_start|>user\n{''.join(parts)}"))
        server.prompts.append(ids)
        return {"chunks": [{"prompt_token_ids": ids, "choices": [{"token_ids": [40], "finish_reason": "stop"}]}]}

    server.expand, server.edit = lambda part: oracle.image(opened(part["image_url"]["url"]), 1)[0], str
    server.cards = [{"id": "big", "owned_by": "vllm", "root": str(folders["qwen2_vl"])}]
    server.answer, server.prompts = answer, []
    return server


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_stock_vllm_reads_a_look_in_mid_reply_as_the_local_engine_does(stock_vllm, qwen, system):
    policy = "when=start,select=fixed:0/0/0.5/1,place=append"
    trace = tvc.load("big", base_url=stock_vllm.url).ask(IMAGE, "Why?", policy=policy, system=system)
    renderer = qwen.renderer(tvc.Problem("Why?", IMAGE), tvc.Options(system=system))
    assert stock_vllm.prompts[-1] == flatten(renderer.context(tvc.Trace(trace.parts[:1])), qwen.family).ids.tolist()


def test_a_stock_vllm_that_ignores_images_is_refused_at_the_start_and_later(stock_vllm):
    model = tvc.load("big", base_url=stock_vllm.url)
    stock_vllm.expand = lambda _: "<|vision_start|><|image_pad|><|vision_end|>"
    with pytest.raises(ServerFailure, match="drops images"):
        model.ask(IMAGE, "Why?")
    with pytest.raises(tvc.InputError, match="ignores images"):
        tvc.load("big", base_url=stock_vllm.url)


def test_a_stock_vllm_whose_template_changes_a_thought_is_told_how_to_get_its_token_route(stock_vllm, tmp_path):
    stock_vllm.edit = lambda prompt: prompt.strip()
    with pytest.raises(tvc.InputError, match="start it with --enable-scale-out"):
        diagnose(tvc.load("big", base_url=stock_vllm.url), write_problems(tmp_path, "1"), tmp_path / "out")


def test_a_refusal_fails_one_problem_and_a_broken_stream_stops_a_run_that_then_resumes(server, tmp_path):
    troubles = {
        "<b>0</b>": [{"status": 429, "headers": {"retry-after-ms": "1"}}],
        "<b>2</b>": [{"content": "1", "cut": 1}],
    }

    def answer(request):
        asked = json.dumps(request["messages"])
        planned = next((replies for mark, replies in troubles.items() if mark in asked), [])
        return {"status": 400} if "<b>1</b>" in asked else planned.pop() if planned else {"content": "The answer is 1."}

    server.answer, problems = answer, write_problems(tmp_path, "111")
    model = tvc.load("hosted", base_url=server.url, max_batch=1)
    with pytest.raises(ServerFailure, match="broke off"):
        evaluate(model, problems, tmp_path / "out")
    summary = evaluate(model, problems, tmp_path / "out")
    assert [(each["n"], each["score"], each["looked"]) for each in summary["policies"]] == [(2, 100, 0), (2, 100, 1)]
    assert [failure["id"] for failure in summary["failed"]] == ["1"]
    # The first reply serves both policies: one refused call, then one for it and one for the look.
    assert sum("<b>0</b>" in json.dumps(request["messages"]) for request in server.requests) == 3


def test_the_command_line_and_a_second_server_can_stand_in_front_of_ours(qwen, script, tmp_path, capsys):
    IMAGE.save(tmp_path / "image.png")
    with serving(qwen) as behind:
        script(qwen, "It is 4.", "It is 5.")
        remote = ["--model", "tiny", "--base-url", str(behind.base_url), "--json"]
        assert run_cli(["ask", str(tmp_path / "image.png"), "Why?", *remote, "--policy", "when=answer"]) == 0
        told = json.loads(capsys.readouterr().out)
        assert told["text"] == "It is 4.\nLook at the image again, then continue:\nIt is 5."
        with serving(tvc.load("tiny", base_url=str(behind.base_url)), policy="when=answer") as front:
            reply = front.chat.completions.create(model="tiny", messages=asking("Why?", IMAGE))
    assert (reply.choices[0].message.content, reply.choices[0].looks) == ("It is 5.", told["looks"])
    assert run_cli(["ask", "Why?", *remote]) == 2
    assert "check --base-url" in capsys.readouterr().err


def test_an_outage_does_not_turn_a_token_server_into_a_chat_api(server, folders, monkeypatch):
    monkeypatch.setattr("tvc.engine.remote.client._ATTEMPTS", 1)
    server.cards = [{"id": "big", "owned_by": "vllm", "root": str(folders["qwen2_vl"])}]
    server.answer = lambda _: {"status": 503}
    with pytest.raises(ServerFailure, match="503"):
        tvc.load("big", base_url=server.url)


def test_a_chat_api_gets_its_own_name_for_the_limit_and_is_sampled_unasked_only_with_a_warning(server, caplog):
    def answer(request):
        refused = (
            "max_tokens" if "max_tokens" in request else "temperature" if request.get("temperature", 1) != 1 else None
        )
        return {"status": 400, "message": f"Unsupported parameter: '{refused}'"} if refused else {"content": "Four."}

    server.answer = answer
    model = tvc.load("hosted", base_url=server.url)
    assert model.ask(IMAGE, "Why?", temperature=1, max_new_tokens=9).text == "Four."
    assert server.requests[-1]["max_completion_tokens"] == 9
    with pytest.raises(tvc.InputError, match="temperature"):
        model.ask(IMAGE, "Why?", temperature=0.5)
    assert (model.ask(IMAGE, "Why?").text, "samples at its own" in caplog.text) == ("Four.", True)


@pytest.mark.parametrize("token_server", ["vllm"], indirect=True)
def test_a_server_that_drops_images_or_tiles_them_otherwise_is_never_scored(token_server):
    model = tvc.load("big", base_url=token_server.url)
    chunk = {"choices": [{"token_ids": [5], "finish_reason": "stop"}], "usage": {"prompt_tokens": 30}}
    token_server.answer = lambda body: {"chunks": [chunk]} if "token_ids" in body else {"status": 400}
    with pytest.raises(ServerFailure, match="read a prompt of 30 tokens"):
        model.ask(IMAGE, "Why?")
    with pytest.raises(tvc.InputError, match="ignores images"):
        tvc.load("big", base_url=token_server.url)


@pytest.mark.parametrize("token_server", ["vllm"], indirect=True)
def test_results_say_that_a_server_did_not_pool(token_server, tmp_path):
    policies = ["none", "when=start,pool=2"]
    summary = evaluate(
        tvc.load("big", base_url=token_server.url), write_problems(tmp_path, "1"), policies=policies, max_new_tokens=2
    )
    assert "not the paper's method" in summary["findings"][0]


def test_a_chat_api_that_thinks_is_sampled_and_is_tried_greedily_only_once(server):
    server.answer = lambda _: {"reasoning": "Hm.", "content": "Five."}
    model = tvc.load("hosted", base_url=server.url)
    assert [model.ask(IMAGE, question).reply for question in ("Why?", "How?")] == ["Five."] * 2
    assert [request["temperature"] for request in server.requests] == [0, 0.6, 0.6]


def test_a_run_that_took_vllm_for_a_chat_api_resumes_so(stock_vllm, tmp_path):
    problems, (continuing, cards) = write_problems(tmp_path, "11"), (stock_vllm.answer, stock_vllm.cards)
    stock_vllm.answer = lambda body: (
        continuing(body) if "return_token_ids" in body or "messages" not in body else {"content": "1"}
    )
    stock_vllm.cards = []
    evaluate(tvc.load("big", base_url=stock_vllm.url), problems, tmp_path / "out", policies=["none"], limit=1)
    stock_vllm.cards = cards
    (arm,) = evaluate(tvc.load("big", base_url=stock_vllm.url), problems, tmp_path / "out")["policies"]
    assert (arm["n"], arm["score"]) == (2, 100)
