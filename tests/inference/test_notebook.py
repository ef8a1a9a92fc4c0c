"""tvc from a notebook: models, tables and conversations that are already in memory."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
from files import HOSTILE
from oracle import Oracle, noise_image
from servers import asking

import tvc
from tvc.evaluate import evaluate
from tvc.evaluate.decision import recommend

IMAGES = [noise_image(seed) for seed in range(2)]
ROOT = Path(__file__).parents[2]


def test_a_loaded_model_is_copied_and_stays_usable(folders):
    oracle = Oracle(folders["idefics3"])
    before = oracle.generate("Why?", IMAGES[:1], 9)
    ours = tvc.load(oracle.model, oracle.processor, enlarge="on").ask(IMAGES[0], "Why?", max_new_tokens=9)
    assert ours.token_ids == before == oracle.generate("Why?", IMAGES[:1], 9)


@pytest.mark.parametrize("kind", [pandas.DataFrame, datasets.Dataset.from_dict])
def test_a_table_with_pillow_images_gives_a_table_with_its_own_columns(qwen, kind):
    columns = {
        "question": ["Why?", "How?", "Who?"],
        "image": [*IMAGES, None],
        "answer": ["1"] * 3,
        "shop": ["a", "b", "c"],
    }
    result = evaluate(qwen, kind(columns), policies=["none"], limit=2, metric="exact", by="Shop", max_new_tokens=9)
    table = result.table()
    assert (list(table.shop), list(table.metric), list(result["by"])) == (["a", "b"], ["exact"] * 2, ["a", "b"])
    assert table.response[1] == qwen.ask(IMAGES[1], "How?", max_new_tokens=9).text


def test_messages_are_asked_and_evaluated_as_a_problem_with_a_history_is(qwen):
    messages = [*asking("Look.", IMAGES[0]), {"role": "assistant", "content": "Yes."}]
    messages.append(
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "And "},
                {"type": "image", "image": IMAGES[1]},
                {"type": "text", "text": "?"},
            ],
        }
    )
    problem = tvc.Problem("And ?", IMAGES, [tvc.Turn("user", "Look.", 1), tvc.Turn("assistant", "Yes.")], [4])
    options = {"policy": "when=start,place=append", "max_new_tokens": 9}
    (expected,) = qwen.ask_many([problem], **options)
    assert qwen.ask(messages, **options) == list(qwen.stream(messages, **options))[-1] == expected
    result = evaluate(qwen, [{"messages": messages, "answer": "1"}], policies=[options["policy"]], max_new_tokens=9)
    assert (result.table().response[0], len(expected.looks[0].views)) == (expected.text, 2)


def test_a_trace_shows_its_looks_and_its_text_stays_text(qwen, script):
    script(qwen, f"<script>{HOSTILE[0]}")
    trace = qwen.ask(IMAGES[0], "Why?", policy="zoom,select=fixed:0/0/1/.5")
    assert str(trace).startswith("[look at token 0 (start, prompt): image 0 at 0.00/0.00/1.00/0.50")
    assert (trace._repr_html_().count("<img"), "<script>" in trace._repr_html_(), "ids" in repr(trace)) == (
        1,
        False,
        False,
    )


def test_a_policy_takes_the_command_lines_strings_and_a_sweep_can_be_read(qwen):
    class After:
        def __init__(self, tokens):
            self.tokens = tokens

        def fires(self, progress):
            return progress.since_look > self.tokens

    assert tvc.Policy("zoom", when="every:9+answer", select="zoom:2") == tvc.parse_policy(
        "zoom,when=every:9+answer,select=zoom:2"
    )
    sweep = [tvc.Policy(when=After(tokens), max_looks=1) for tokens in (3, 5)]
    assert list(qwen.policies(sweep)) == ["when=After(tokens=3),max_looks=1", "when=After(tokens=5),max_looks=1"]


@pytest.mark.parametrize(
    ("gain", "reach", "significant", "tokens", "expected"),
    [
        (20, 5, True, 200, "Use zoom: it gains at least 15.0 points, for 200 image tokens a reply in place of 100."),
        (0, 2, False, 40, "Use zoom: it loses at most 2.0 points, for 40 image tokens a reply in place of 100."),
        (
            5,
            9.8,
            False,
            200,
            "Keep none for now. If zoom does gain 5.0 points, about 680 more problems should show it.",
        ),
        (-5, 9, False, 200, "Keep none: no other policy scored higher."),
    ],
)
def test_an_evaluation_ends_with_a_recommendation(gain, reach, significant, tokens, expected):
    difference = {"value": gain, "ci": [gain - reach, gain + reach], "significant": significant}
    first = {"policy": "none", "score": 50, "image_tokens": 100, "difference": None}
    advice = recommend(
        [first, {"policy": "zoom", "n": 100, "image_tokens": tokens, "difference": difference}], "my model", {}
    )
    assert (advice["text"], advice["command"]) == (
        expected,
        f"tvc serve --model 'my model' --policy {advice['policy']}",
    )


def test_problems_that_share_an_image_are_one_cluster(qwen):
    rows = [{"question": f"{number}?", "image": IMAGES[number // 2], "answer": "1"} for number in range(4)]
    clusters = list(evaluate(qwen, rows, policies=["none"], limit=3, max_new_tokens=1).table().cluster)
    assert (len(clusters), clusters[0] == clusters[1] != clusters[2]) == (3, True)


def test_the_example_notebook_runs(qwen, script, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr(tvc, "load", lambda *_: qwen, raising=False)
    script(qwen, "220.79")
    names = {}
    for cell in json.loads(Path("notebook.ipynb").read_text())["cells"]:
        exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", names)
    assert (list(names["table"].correct), "<img" in names["trace"]._repr_html_()) == ([True, True, False, False], True)


@pytest.mark.parametrize(
    ("preset", "key"), [("paper", {"place": "append"}), ("paper", {"max_looks": 4}), ("zoom", {"pool": 2})]
)
def test_a_keyword_overrides_a_preset_even_with_the_default_value(preset, key):
    ((name, value),) = key.items()
    assert tvc.Policy(preset, **key) == tvc.parse_policy(f"{preset},{name}={value}") != tvc.Policy(preset)


def test_corrected_boxes_are_looked_at_and_never_recommended(qwen, tmp_path):
    def tops(box):
        rows = [{"question": "Why?", "image": IMAGES[0], "answer": "1", "boxes": box}]
        result = evaluate(qwen, rows, tmp_path, policies=["none", "zoom,select=boxes"], max_new_tokens=1)
        assert result["recommendation"] is None
        return result.table().looks[1][0]["views"][0]["box"][1]

    assert tops([0, 0, 0.1, 0.1]) == 0 < tops([[0, 0.9, 0.1, 1]])


def test_a_cheaper_tie_on_few_problems_is_named_but_not_yet_recommended():
    first = {"policy": "none", "score": 100, "image_tokens": 576, "difference": None}
    tie = {
        "policy": "zoom",
        "n": 24,
        "image_tokens": 256,
        "difference": {"value": 0, "ci": [-20, 20], "significant": False},
    }
    assert recommend([first, tie], "m", {})["text"].startswith("Keep none for now. zoom scored the same, for 256 image")


def test_a_handful_of_problems_gives_no_estimate_of_how_many_are_needed():
    first = {"policy": "none", "score": 50, "image_tokens": 100, "difference": None}
    rival = {"policy": "zoom", "n": 6, "image_tokens": 40}
    rival["difference"] = {"value": 0, "ci": [-100, 100], "significant": False}
    assert "6 problems are too few to tell" in recommend([first, rival], "model", {})["text"]
