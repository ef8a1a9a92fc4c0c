"""A live vLLM in float32, against the local engine on the same weights: `make test-vllm URL=http://HOST:8000/v1`."""

import os
from pathlib import Path

import openai
import pytest
from PIL import Image

import tvc

URL = os.environ.get("TVC_TEST_VLLM")
pytestmark = pytest.mark.skipif(not URL, reason="needs a live vLLM; see `make test-vllm`")
CHART = Image.open(Path(__file__).parents[2] / "examples/chart.png")
CHART = CHART.crop((0, 0, CHART.width, CHART.width // 4))  # few tiles, for a server on a CPU


@pytest.fixture(scope="module")
def models():
    card = openai.OpenAI(base_url=URL, api_key=os.environ.get("TVC_MODEL_API_KEY", "none")).models.list().data[0]
    return tvc.load(card.id, base_url=URL), tvc.load(card.root, dtype="float32", enlarge="on")


@pytest.mark.parametrize(
    "policy",
    [
        "none",
        "none,budget={other}",
        "paper",
        "paper,budget={other}",
        "paper,place=append",
        "paper,pool=1",
        "paper,place=append,pool=1",
        "paper,place=turn,pool=1",
        "paper,place=append,select=fixed:0/0/0.6/0.5",
        "zoom,select=fixed:0/0/0.6/0.5",
    ],
)
def test_the_tokens_are_the_local_engines(models, policy):
    there, here = models
    takes_features = "features" in there.identity["device"]
    policy = policy.format(other=here.family.tile_tokens * 5 if here.family.enlarges else 40)
    if tvc.Policy(policy).can_look and tvc.Policy(policy).pool > 1 and not takes_features:
        pytest.skip("this server takes no features")
    settings = {"policy": policy, "max_image_tokens": here.family.tile_tokens, "max_new_tokens": 90}
    if here.family.enlarges and not takes_features:
        if "budget" in policy or "fixed" in policy:
            pytest.skip("this server tiles every image in its own way")
        del settings["max_image_tokens"]
    remote, local = (each.ask(CHART, "Describe the chart in detail.", **settings) for each in (there, here))
    assert remote.token_ids == local.token_ids
    assert [look.image_tokens for look in remote.looks] == [look.image_tokens for look in local.looks]
    assert len(remote.looks) == tvc.Policy(policy).can_look


def test_a_system_prompt_and_a_question_without_an_image_are_read_alike(models):
    remote, local = (each.ask(None, "Name a fruit.", system="Be brief.", max_new_tokens=12) for each in models)
    assert remote.token_ids == local.token_ids
