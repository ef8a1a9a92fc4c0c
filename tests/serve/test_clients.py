"""The server as an application meets it: real clients with their defaults, JSON, and confidence."""

import logging
from typing import Literal

import openai
import pydantic
import pytest
import torch
from agreement import QUESTION
from oracle import noise_image
from servers import asking, serving
from tiny_models import THINKING_TEMPLATE, save_thinking

import tvc

IMAGE = noise_image(0)


class Receipt(pydantic.BaseModel):
    paid: bool
    kind: Literal["cash", "card"]
    total: int = pydantic.Field(ge=0, le=999)


@pytest.fixture(scope="module")
def client(qwen):
    with serving(qwen) as client:
        yield client


def complete(client, messages=None, stream=False, **fields):
    messages = messages or asking(QUESTION, IMAGE)
    return client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=fields)


@pytest.mark.parametrize(
    ("fields", "said", "content", "reasoning"),
    [
        (
            {"policy": "when=every:2,max_looks=1"},
            ["It is tall. It is 5."],
            "It is tall. It is 5.",
            "\nLet me see the image again:",
        ),
        ({"policy": "when=bridge,bridge=Again:"}, ["Aga is. Again:", "Five. A"], "Aga is.\nFive. A", " Again:"),
        (
            {"policy": "when=box,bridge=Again:"},
            ["It is Again: [page 1: 0 0 50 50]", "5"],
            "It is 5",
            " Again: [page 1: 0 0 50 50]",
        ),
        ({"policy": "when=box,bridge=Again:"}, ["Tall. Again: it is 5."], "Tall. Again: it is 5.", ""),
        ({"policy": "when=answer,bridge=Again:"}, ["Four.", " Five."], " Five.", "Four.\nAgain:"),
        ({"policy": "when=answer,bridge=Again:"}, ["Four.", ""], "Four.", "Four.\nAgain:"),
        ({"prompt": "describe"}, ["A bar.", " Five."], " Five.", f"A bar.\nQuestion: {QUESTION}\nAnswer:"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_content_is_only_what_a_person_should_read(client, qwen, script, fields, said, content, reasoning, stream):
    script(qwen, *said)
    reply = complete(client, stream=stream, **fields)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert ["".join(getattr(part, name, "") or "" for part in parts) for name in ("content", "reasoning")] == [
        content,
        reasoning,
    ]
    script(qwen, *said)
    assert qwen.ask(IMAGE, QUESTION, **fields).reply == content.strip()


@pytest.mark.parametrize("policy", ["none", "zoom", "contrast=1", "when=every:3,max_looks=1"])
def test_a_parsed_reply_fits_its_schema_after_any_look_and_can_be_sent_back(client, policy):
    settings = {"model": "tiny", "response_format": Receipt, "max_tokens": 240, "extra_body": {"policy": policy}}
    first = client.chat.completions.parse(messages=(messages := asking(QUESTION, IMAGE)), **settings).choices[0]
    second = client.chat.completions.parse(messages=[*messages, first.message, *asking("Sure?")], **settings).choices[0]
    assert [(type(each.message.parsed), each.finish_reason) for each in (first, second)] == [(Receipt, "stop")] * 2
    assert len(first.looks) == (policy not in ("none", "contrast=1"))


def test_a_thinking_model_is_held_to_a_schema_only_in_its_answer(thinker):
    trace = thinker.ask(IMAGE, QUESTION, json_schema=Receipt, max_new_tokens=240)
    assert (bool(trace.reasoning), type(Receipt.model_validate_json(trace.reply))) == (True, Receipt)


@pytest.mark.parametrize("schema", [{"type": "colour"}, {"enum": list(range(30_000))}])
def test_a_schema_that_is_wrong_or_huge_is_refused(client, schema):
    with pytest.raises(openai.BadRequestError, match="JSON schema cannot be used"):
        complete(client, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def test_fields_that_cannot_change_a_reply_are_accepted_and_a_demanded_call_is_not(client):
    tools = [{"type": "function", "function": {"name": "search", "parameters": {}}}]
    echoed = {
        "role": "assistant",
        "content": "Hi.",
        "provider_specific_fields": {"reasoning": "a"},
        "function_call": None,
    }
    messages = [{"role": "user", "name": "Ada", "content": "Hello."}, echoed, *asking("Why?")]
    assert complete(client, messages, tools=tools, store=True, max_tokens=2).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        complete(client, tools=tools, tool_choice="required")


def test_low_detail_is_one_tile(client):
    (message,) = asking(QUESTION, noise_image(1, (900, 900)))
    message["content"][0]["image_url"]["detail"] = "low"
    assert complete(client, [message], max_tokens=1).usage.image_tokens <= 256


@pytest.mark.families("qwen2_vl")
def test_log_probabilities_and_penalties_follow_from_the_oracles_logits(client, qwen, oracle, monkeypatch):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)
    fields = {"policy": "when=every:9,max_looks=1", "presence_penalty": 1.5, "frequency_penalty": 2}
    trace = qwen.ask(IMAGE, QUESTION, max_new_tokens=40, logprobs=2, **fields)
    told = complete(client, max_tokens=40, logprobs=True, top_logprobs=2, **fields).choices[0].logprobs.content
    after = len(trace.parts[2].ids)
    chances = oracle.forward(*oracle.rebuild(QUESTION, [IMAGE], trace.parts)).logits[0, -after - 1 : -1].log_softmax(-1)
    assert [each.logprob for each in told] == trace.logprobs
    assert trace.logprobs[-after:] == pytest.approx(chances[range(after), trace.parts[2].ids].tolist(), abs=1e-3)
    assert [each.logprob for each in told[-1].top_logprobs] == pytest.approx(
        chances[-1].topk(2).values.tolist(), abs=1e-3
    )
    chances[:, [*qwen.family.markup_ids, *qwen.family.placeholder_ids]] = -torch.inf
    for index, own in enumerate(chances, len(trace.token_ids) - after):
        counts = torch.bincount(torch.tensor(trace.token_ids[:index]), minlength=len(own))
        assert (own - 1.5 * (counts > 0) - 2 * counts).argmax() == trace.token_ids[index]


def test_a_request_can_switch_thinking(tmp_path):
    switched = THINKING_TEMPLATE.replace("<think>\n", "<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}")
    with serving(tvc.load(save_thinking(tmp_path, template=switched))) as client:
        replies = [complete(client, max_tokens=9, chat_template_kwargs={"enable_thinking": on}) for on in (True, False)]
    assert [hasattr(reply.choices[0].message, "reasoning") for reply in replies] == [True, False]


def test_a_request_is_one_line_of_the_log_without_its_text(qwen, caplog):
    with caplog.at_level(logging.INFO, "tvc"), serving(qwen) as client:
        complete(client, asking("My secret?"), max_tokens=2)
    (line,) = (message for message in caplog.messages if "status=" in message)
    assert ("status=200" in line, "completion_tokens=2" in line, "secret" in caplog.text) == (True, True, False)


def test_contrast_and_a_schema_leave_log_probabilities_the_models_own(qwen):
    settings = {"logprobs": 0, "json_schema": {"const": 12}}
    plain, contrasted = (qwen.ask(IMAGE, QUESTION, policy=each, **settings) for each in ("none", "contrast=1"))
    assert contrasted.logprobs[0] == pytest.approx(plain.logprobs[0]) != pytest.approx(0, abs=0.1)


class Tree(pydantic.BaseModel):
    branches: list["Tree"] = pydantic.Field(max_length=1)


def test_a_recursive_class_is_a_schema_and_a_thin_image_has_a_low_detail(client, qwen):
    assert qwen.ask(None, QUESTION, json_schema=Tree, max_new_tokens=20).text.startswith('{"branches": [')
    (message,) = asking(QUESTION, IMAGE.resize((3000, 2)))
    message["content"][0]["image_url"]["detail"] = "low"
    assert complete(client, [message], max_tokens=1).usage.completion_tokens == 1
