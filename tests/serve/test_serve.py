"""`tvc serve`, through the official client."""

import base64
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle, noise_image
from PIL import Image
from servers import asking, fetch, image_part, raw, serving

import tvc
from tvc.cli.main import run as run_cli
from tvc.engine import local
from tvc.engine.dispatcher import Dispatcher
from tvc.serve.choice import StopFinder

IMAGE = noise_image(0)
LOOKING = "when=every:9,max_looks=2"
ENDLESS = {"temperature": 2, "top_k": 40, "seed": 0, "max_tokens": 1900, "policy": "none"}


@pytest.fixture(scope="module")
def served(folders):
    model = tvc.load(folders["qwen2_vl"], device="cpu", max_batch=4)
    with serving(model, max_queue=4, max_body_mib=1) as client:
        client.engine = model.engine
        yield client


def complete(client, messages, stream=False, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=fields)


def streamed(client, messages, **fields):
    """(each choice's content, reasoning, looks and finish reason; the usage)."""
    *chunks, last = complete(client, messages, True, stream_options={"include_usage": True}, **fields)
    choices = []
    for index in range(fields.get("n", 1)):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        content, reasoning = (
            "".join(getattr(each.delta, name, None) or "" for each in own) for name in ("content", "reasoning_content")
        )
        assert own[0].delta.role == "assistant"
        assert len(own[-1].looks) == sum(hasattr(each, "look") for each in own)
        choices.append((content, reasoning, own[-1].looks, own[-1].finish_reason))
    return choices, last.usage


def metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (.*)", fetch(client, None, "/metrics")[1], re.MULTILINE)[1])


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("policy", ["none", "paper", LOOKING, "when=every:9,place=turn,select=diverse:0.5"])
def test_a_reply_is_what_ask_gives_streamed_or_not(served, qwen, policy):
    trace = qwen.ask(IMAGE, "Why?", policy=policy, max_new_tokens=90)
    expected = json.loads(json.dumps(trace.to_dict()))
    reply = complete(served, asking("Why?", IMAGE), policy=policy, max_tokens=90)
    (choice,) = reply.choices
    assert (choice.message.content.split(), choice.finish_reason) == (trace.reply.split(), "length")
    assert choice.looks == expected["looks"]
    assert expected["usage"].items() <= reply.usage.model_dump().items()
    assert streamed(served, asking("Why?", IMAGE), policy=policy, max_completion_tokens=90) == (
        [(choice.message.content, getattr(choice.message, "reasoning", ""), expected["looks"], "length")],
        reply.usage,
    )


def test_the_real_model_answers_as_it_does_on_the_command_line(smolvlm):
    chart, settings = Image.open("examples/chart.png"), {"policy": "paper,place=append", "max_image_tokens": 64}
    trace = smolvlm.ask(chart, "Describe the chart in detail.", max_new_tokens=90, **settings)
    assert trace.looks
    with serving(smolvlm) as client:
        messages = asking("Describe the chart in detail.", chart)
        assert (
            complete(client, messages, max_tokens=90, **settings).choices[0].message.content.split()
            == trace.reply.split()
        )
        assert streamed(client, messages, max_tokens=90, **settings)[0][0][0].split() == trace.reply.split()


def test_n_and_seed_give_the_samples_of_ask_and_no_seed_gives_new_ones(served, qwen):
    traces = qwen.ask(IMAGE, "Why?", samples=3, temperature=1, seed=7, top_p=0.9, max_new_tokens=12)
    settings = {"n": 3, "temperature": 1, "top_p": 0.9, "max_tokens": 12}
    choices, usage = streamed(served, asking("Why?", IMAGE), seed=7, **settings)
    assert [content for content, *_ in choices] == [trace.text for trace in traces]
    assert usage.completion_tokens == 36
    unseeded = [complete(served, asking("Why?", IMAGE), **settings).choices for _ in range(2)]
    assert len({choice.message.content for choices in unseeded for choice in choices}) == 6


def test_several_turns_and_images_keep_their_places(served, folders, logits_seen):
    second, text = noise_image(1, (60, 90)), lambda words: {"type": "text", "text": words}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *asking("What is it?", IMAGE),
        {"role": "assistant", "content": "A chart.", "reasoning_content": "Hmm.", "tool_calls": None},
        {"role": "user", "content": [text("And "), image_part(second), text(" <|im_end|>?")]},
    ]
    complete(served, messages, max_tokens=1)
    oracle = Oracle(folders["qwen2_vl"])
    (first, first_cells), (last, last_cells) = oracle.image(IMAGE, 1), oracle.image(second, 1)
    ids = oracle.ids(
        f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{first}What is it?<|im_end|>\n"
        f"<|im_start|>assistant\nA chart.<|im_end|>\n<|im_start|>user\nAnd {last}"
    )
    ids += oracle.tokenizer.encode(" <|im_end|>?", split_special_tokens=True)
    ids += oracle.ids("<|im_end|>\n<|im_start|>assistant\n")
    expected = oracle.forward(ids, [(first_cells, None), (last_cells, None)]).logits[0, -1]
    torch.testing.assert_close(logits_seen[tuple(ids)], expected, atol=2e-4, rtol=0)


def test_a_stop_string_ends_the_content_but_not_the_reasoning_or_a_bridge(thinker, script):
    script(thinker, "One. Two. Three.\n</think>\n\nFour and Five. Two. Six.")
    with serving(thinker) as client:
        fields = {"stop": ["\n", ". Two"], "policy": "when=every:2,max_looks=1", "temperature": 0}
        reply = complete(client, asking("Why?", IMAGE), **fields)
        ((content, reasoning, _, ending),), usage = streamed(client, asking("Why?", IMAGE), **fields)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content, reply.choices[0].finish_reason) == (content, reasoning, ending)
    assert (content, reasoning, ending) == ("Four and Five", "One.\nLet me see the image again: Two. Three.", "stop")
    assert usage.completion_tokens == len(
        thinker.family.chat.encode("One. Two. Three.\n</think>\n\nFour and Five. Two")
    )


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=3), max_size=3))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stops):
    finder, text = StopFinder(stops), "".join(pieces)
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert "".join(map(finder.feed, pieces)) + finder.flush() == text[: min(ends)[1] if ends else None]


def test_fields_that_change_nothing_are_accepted(served):
    neutral = {"frequency_penalty": 0.0, "logprobs": False, "user": "me", "tools": [], "stop": None, "top_k": -1}
    plain, dressed = (complete(served, asking("Why?"), max_tokens=5, **fields).choices for fields in ({}, neutral))
    assert plain == dressed
    assert [model.id for model in served.models.list()] == [served.models.retrieve("tiny").id] == ["tiny"]


def with_image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}


def data_of(content):
    return {"url": "data:image/jpeg;base64," + base64.b64encode(content).decode()}


def blank_png(side):
    Image.new("1", (side, side)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


JPEG = base64.b64decode(image_part(IMAGE, "JPEG")["image_url"]["url"].partition(",")[2])


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (with_image(data_of(JPEG[:900])), 400, r"messages\[0\].content\[0\] is damaged"),
        (with_image(data_of(blank_png(20_000))), 400, "megapixels"),
        (with_image({"url": "data:image/png;base64,abcde"}), 400, "base64"),
        (with_image(data_of(JPEG) | {"detail": "tiny"}), 400, "detail"),
        (with_image(data_of(bytes(2**20))), 413, "1 MiB"),
        ({"messages": asking("?", *[noise_image(0, (8, 8))] * 65)}, 400, "64 images"),
        ({"messages": asking("7 " * 3000)}, 400, "context holds 2,048"),
        ({"messages": [*asking("?"), {"role": "assistant", "content": "It"}]}, 400, "last message"),
        ({"messages": [{"role": "tool", "content": "?"}]}, 400, "messages.0.role"),
        ({"messages": asking("7 " * 400_000)}, 400, "800,000 characters but the context"),
        ({"messages": asking("{question}" * 9000), "prompt": "{question}" * 300}, 400, "characters long"),
        ({"max_image_tokens": 10**400}, 400, "max_image_tokens"),
        (dict.fromkeys(map(str, range(99))), 400, "over 64 fields"),
        ({"messages": []}, 400, "messages"),
        ({"max_tokens": 10**9}, 400, "lower max_tokens"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, 400, "differ"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 9}, 400, "holds 8 sequences"),
        ({"stop": ""}, 400, "stop"),
        ({"frequency_penalty": 5}, 400, "frequency_penalty"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias"),
        ({"polcy": "paper"}, 400, "polcy"),
        ({"policy": "papre"}, 400, "did you mean 'paper'"),
        ({"policy": "when=antigravity:Fly"}, 400, "cannot be imported from here"),
        ({"policy": "select=antigravity:Fly"}, 400, "cannot be imported from here"),
        ({"model": "another"}, 404, "ask for 'tiny'"),
        (b"{", 400, "JSON"),
        (b"[" * 100_000, 400, "JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_an_error_in_openais_shape(served, change, status, cause):
    code, text = fetch(
        served, change if isinstance(change, bytes) else {"messages": asking("?"), "stream": True} | change
    )
    error = json.loads(text)["error"]
    assert (code, set(error)) == (status, {"message", "type", "param", "code"})
    assert re.search(cause, error["message"])


def test_no_url_is_fetched_and_no_file_is_read(served, server, tmp_path):
    IMAGE.save(path := tmp_path / "image.png")
    for url in (f"{server.url}/image.png", str(path), path.as_uri()):
        with pytest.raises(openai.BadRequestError, match="fetches no URL and reads no file"):
            complete(served, with_image({"url": url})["messages"])
    assert server.fetched == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_decoding_and_frees_its_pages(served, monkeypatch, stream):
    engine, sample = served.engine, local.sample
    monkeypatch.setattr(local, "sample", lambda *given: time.sleep(0.02) or sample(*given))
    with raw(served, {"messages": asking("Why?", IMAGE), "n": 4, "stream": stream, **ENDLESS}):
        wait_until(lambda: len(engine.scheduler.running) == 4)
    steps = engine.work.steps
    assert complete(served, asking("Next?"), max_tokens=1).usage.completion_tokens == 1
    assert engine.work.steps - steps < 100
    assert metric(served, "tvc_cache_pages_in_use") == 0
    assert metric(served, 'tvc_requests_total{status="499"}') >= 1


def test_a_full_queue_gives_429_and_then_recovers(served, monkeypatch):
    sample, body = local.sample, {"messages": asking("Why?"), "n": 4, **ENDLESS}
    monkeypatch.setattr(local, "sample", lambda *given: time.sleep(0.02) or sample(*given))
    with raw(served, body), raw(served, body):
        wait_until(lambda: metric(served, "tvc_sequences_waiting") == metric(served, "tvc_sequences_running") == 4)
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(served, asking("Why?"))
        assert refusal.value.response.headers["retry-after"] == "1"
        assert fetch(served, None, "/health")[0] == 200
    wait_until(lambda: not metric(served, "tvc_sequences_waiting") + metric(served, "tvc_sequences_running"))
    assert complete(served, asking("Why?"), max_tokens=1).choices


@pytest.mark.parametrize("failure", ["encoder", "logits"])
def test_a_request_that_fails_inside_the_engine_harms_no_other(served, qwen, monkeypatch, failure):
    poison, family = noise_image(9, (30 + 40 * (failure == "logits"), 30)), served.engine._family
    preprocess = family.preprocess

    def prepare_badly(image, grid):
        if image.size == poison.size and failure == "encoder":
            raise MemoryError
        return preprocess(image, grid) * (torch.nan if image.size == poison.size else 1)

    monkeypatch.setattr(family, "preprocess", prepare_badly)
    with ThreadPoolExecutor() as pool:
        good = pool.submit(
            complete, served, asking("Why?", IMAGE), policy=LOOKING, max_tokens=400, temperature=1, seed=0
        )
        wait_until(lambda: served.engine.scheduler.running)
        with pytest.raises(openai.InternalServerError, match="The model failed"):
            complete(served, asking("Why?", poison), temperature=1)
        expected = qwen.ask(IMAGE, "Why?", policy=LOOKING, max_new_tokens=400, temperature=1)
        assert good.result().choices[0].message.content.split() == expected.reply.split()


def test_a_finished_request_has_left_the_count_when_its_client_hears(qwen):
    def job():
        yield from iter(lambda: bool(heard), True)

    heard, dispatcher = [], Dispatcher(lambda: qwen.engine)
    dispatcher.submit(job(), 3).add_done_callback(lambda _: heard.append(dispatcher.running))
    heard.append("go")
    wait_until(lambda: len(heard) == 2)
    dispatcher.close()
    assert heard == ["go", 0]


def test_clients_at_once_each_get_their_own_answer(served, qwen):
    problems = [(noise_image(seed % 3), f"Why {seed}?") for seed in range(24)]
    expected = [trace.reply.split() for trace in qwen.ask_many(problems, policy=LOOKING, max_new_tokens=50)]

    def ask(problem):
        fetch(served, b"{")
        return streamed(served, asking(problem[1], problem[0]), policy=LOOKING, max_tokens=50)[0][0][0].split()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, problems)) == expected


def test_a_reply_that_a_shutdown_cuts_ends_with_an_error(qwen, monkeypatch):
    sample = local.sample
    monkeypatch.setattr(local, "sample", lambda *given: time.sleep(0.02) or sample(*given))
    monkeypatch.setattr("tvc.serve.run._LAST_REPLIES_S", 0.5)
    with ThreadPoolExecutor() as pool:
        with serving(qwen) as server:
            client = openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0)
            replies = [pool.submit(ask, client, asking("Why?"), **ENDLESS) for ask in (complete, streamed)]
            wait_until(lambda: metric(server, "tvc_sequences_running") == 2)
        for reply in replies:
            with pytest.raises(openai.APIError, match="shutting down"):
                reply.result()


def test_other_addresses_need_a_key_and_a_key_is_checked(qwen, capsys, monkeypatch):
    monkeypatch.delenv("TVC_API_KEY", raising=False)
    assert run_cli(["serve", "--host", "0.0.0.0"]) == 2
    assert "TVC_API_KEY" in capsys.readouterr().err
    with serving(qwen, api_key="secret") as client:
        assert complete(client, asking("Why?"), max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            complete(client.with_options(api_key="wrong"), asking("Why?"))
        assert [fetch(client, None, path)[0] for path in ("/health", "/metrics", "/v1/models", "/")] == [
            200,
            401,
            401,
            401,
        ]
        assert fetch(client, None, "/", Authorization=f"Basic {base64.b64encode(b'any:secret').decode()}")[0] == 200


@pytest.mark.parametrize("headers", [{"Host": "site.example"}, {"Origin": "http://site.example"}, {"Origin": "null"}])
def test_another_sites_page_cannot_use_a_server_without_a_key(served, headers):
    assert fetch(served, {"messages": asking("Why?"), "max_tokens": 1}, **headers)[0] == 403


def test_a_busy_port_is_named(served, folders, capsys):
    arguments = ["serve", "--model", str(folders["qwen2_vl"]), "--port", str(served.base_url.port), "--no-page"]
    assert run_cli(arguments) == 2
    assert "Cannot listen" in capsys.readouterr().err


def test_a_server_that_samples_by_default_draws_anew(qwen):
    with serving(qwen, options={"temperature": 1, "max_new_tokens": 12}) as client:
        assert len({complete(client, asking("Why?")).choices[0].message.content for _ in range(3)}) == 3


def test_requests_that_the_gate_refuses_are_counted(served):
    assert fetch(served, {"messages": asking("Why?")}, Origin="http://other.invalid")[0] == 403
    assert metric(served, 'tvc_requests_total{status="403"}') >= 1


def test_no_request_holds_every_place(folders, monkeypatch):
    model, sample = tvc.load(folders["qwen2_vl"], max_batch=8), local.sample
    monkeypatch.setattr(local, "sample", lambda *given: time.sleep(0.02) or sample(*given))
    with serving(model) as client, raw(client, {"messages": asking("Why?"), "n": 16, **ENDLESS}):
        wait_until(lambda: len(model.engine.scheduler.running) == 7)
        assert complete(client, asking("How?"), max_tokens=2).usage.completion_tokens == 2
        assert min(len(each.continuation.ids) for each in model.engine.scheduler.running) > 0
        assert metric(client, 'tvc_tokens_total{kind="completion"}') == 2  # the long one has not ended
