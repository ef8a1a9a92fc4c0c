"""The web page, in a real browser."""

import json
import shutil
import threading
from contextlib import ExitStack

import pytest
from oracle import noise_image
from playwright.sync_api import expect
from servers import fetch, serving

import tvc
from tvc.engine import local
from tvc.serve.shown import what_was_shown

expect.set_options(timeout=30_000)
HOSTILE = "<script>window.hacked=1</script><img src=x onerror='window.hacked=1'> ${1+1} **b**"


@pytest.fixture
def visit(browser_page):
    with ExitStack() as held:

        def visit(model, **settings):
            client = held.enter_context(serving(model, page=True, **settings))
            held.callback(browser_page.goto, "about:blank")
            browser_page.asked_for.clear()
            browser_page.goto(f"http://127.0.0.1:{client.base_url.port}/")
            return browser_page

        yield visit


def upload(page, path):
    page.locator("input[type=file]").set_input_files(path)


def choose_example(page):
    page.get_by_role("button", name="Example chart").click()
    page.locator("#preview img").wait_for()


def ask(page, question=None):
    if question is not None:
        page.get_by_label("Question").fill(question)
    page.get_by_role("button", name="Ask").click()


def test_both_replies_stream_side_by_side_and_model_output_stays_text(qwen, script, visit, tmp_path):
    script(qwen, f"The bar is tall. It is {HOSTILE}")
    noise_image(0).save(tmp_path / "scan.pdf")
    page = visit(qwen, policy="when=every:2,max_looks=1", options={"max_image_tokens": 36})
    page.set_viewport_size({"width": 1024, "height": 800})
    upload(page, tmp_path / "scan.pdf")
    page.locator("#preview img").wait_for()
    ask(page, "Why?")
    for pane in ("#plain", "#looking"):
        expect(page.locator(f"{pane} .note")).to_be_visible()
        assert HOSTILE in page.locator(pane).inner_text()
    assert page.locator("#plain").bounding_box()["y"] == page.locator("#looking").bounding_box()["y"]
    assert page.locator("#plain .look").count() == 0
    assert "image pooled 4x4" in page.locator("#looking .look").inner_text()
    assert page.locator("#looking img").count() == 1
    assert page.evaluate("window.hacked") is None

    page.get_by_label("Policy").fill("<b>papre</b>")
    ask(page)
    expect(page.get_by_text("Unknown policy '<b>papre</b>'")).to_be_visible()
    page.get_by_label("as in the paper").check()
    expect(page.get_by_label("Policy")).to_have_value("paper")
    assert [url for url in page.asked_for if not url.startswith(page.url)] == []


def test_with_its_defaults_the_real_model_is_seen_to_look(smolvlm, visit):
    page = visit(smolvlm, options={"max_image_tokens": 64, "max_new_tokens": 8})
    choose_example(page)
    ask(page)
    expect(page.locator("#looking .note")).to_be_visible(timeout=120_000)
    assert page.get_by_alt_text("Where the model looked").count() == 1
    assert "Plums" in page.locator("#looking").inner_text()


def test_whatever_is_wrong_with_the_form_is_said_in_a_sentence(qwen, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(uploads := tmp_path / "uploads"))
    page = visit(qwen, max_body_mib=1)
    for question, notice in (("", "The question is empty"), ("Why?", "There is no picture yet")):
        ask(page, question)
        expect(page.locator("#plain")).to_contain_text(notice)
    (tmp_path / "text.png").write_text("Not a picture.")
    upload(page, tmp_path / "text.png")
    expect(page.locator("#preview")).to_contain_text("'text.png' is not a readable image")
    shutil.rmtree(uploads)
    ask(page)
    expect(page.locator("#plain")).to_contain_text("The upload has expired")
    page.reload()
    (tmp_path / "large.png").write_bytes(bytes(2**20))
    upload(page, tmp_path / "large.png")
    expect(page.get_by_text("exceed the maximum allowed size")).to_be_visible()
    assert "{" not in page.locator("body").inner_text()


def test_waiting_and_stopping_are_shown_and_a_new_question_replaces_the_old(qwen, script, visit, monkeypatch, capfd):
    script(qwen, "It is 5.")
    page, may_write, sample = visit(qwen, policy="none"), threading.Event(), local.sample
    monkeypatch.setattr(local, "sample", lambda *arguments: may_write.wait(60) and sample(*arguments))
    choose_example(page)
    ask(page)
    expect(page.locator("#plain")).to_contain_text("Working")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#plain")).to_contain_text("Stopped.")
    ask(page)
    expect(page.locator("#plain")).to_contain_text("Working")
    ask(page, "")
    expect(page.locator("#plain")).to_contain_text("The question is empty")
    may_write.set()
    ask(page, "Why?")
    expect(page.locator("#plain")).to_contain_text("It is 5.")
    assert "Traceback" not in capfd.readouterr().err


def test_the_page_fetches_no_url_for_a_visitor(qwen, server):
    image = {"path": f"{server.url}/image.png", "meta": {"_type": "gradio.FileData"}}
    with serving(qwen, page=True) as client:
        body = {"data": [image, "Why?", "none", False], "fn_index": 0, "session_hash": "a"}
        for path, sent in (("queue/join", body), (f"proxy={server.url}", None), (f"file={server.url}", None)):
            status, text = fetch(client, sent, f"/gradio_api/{path}")
            assert (status, json.loads(text)["error"]["message"]) == (400, "The page takes uploaded images only.")
    assert server.fetched == []


def test_a_selection_is_drawn_where_its_cells_lie(model):
    white = noise_image(0, (168, 168)).point(lambda _: 255)
    renderer = model.renderer(tvc.Problem("Why?", white), tvc.Options())
    (drawn,) = what_was_shown(
        renderer, tvc.Look(0, "append", 1, "image", "", "", 1, views=(tvc.LookView(0, cells=(0,)),))
    )
    assert drawn.getpixel((2, 2)) == (255, 255, 255) != drawn.getpixel((160, 160))
