"""The web page, in a real browser."""

import json

from oracle import noise_image
from playwright.sync_api import expect
from servers import fetch, serving

import tvc
from tvc.serve.shown import what_was_shown

HOSTILE = "<script>window.hacked=1</script><img src=x onerror='window.hacked=1'> ${1+1} **b**"


def test_both_replies_stream_side_by_side_and_model_output_stays_text(qwen, script, browser_page, tmp_path):
    script(qwen, f"The bar is tall. It is {HOSTILE}")
    noise_image(0).save(tmp_path / "image.png")
    page = browser_page
    with serving(qwen, page=True, policy="when=every:2,max_looks=1") as client:
        page.goto(home := f"http://127.0.0.1:{client.base_url.port}/")
        page.get_by_label("Question").fill("Why?")
        page.locator("input[type=file]").set_input_files(tmp_path / "image.png")
        page.locator("img[src*='image.png']").wait_for()
        page.get_by_role("button", name="Ask").click()
        for pane in ("#plain", "#looking"):
            expect(page.locator(f"{pane} .note")).to_be_visible(timeout=20_000)
            assert HOSTILE in page.locator(pane).inner_text()
        assert page.locator("#plain .look").count() == 0
        assert "image pooled 4x4, 4 tokens" in page.locator("#looking .look").inner_text()
        assert page.locator("#looking img").count() == 1
        assert page.evaluate("window.hacked") is None

        page.get_by_label("Policy").fill("<b>papre</b>")
        page.get_by_role("button", name="Ask").click()
        expect(page.get_by_text("Unknown policy '<b>papre</b>'")).to_be_visible()
        assert [url for url in page.asked_for if not url.startswith(home)] == []
        page.goto("about:blank")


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
