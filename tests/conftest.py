import gc
import os
import shutil
from functools import cache, partial

import pytest
import torch
from hypothesis import HealthCheck, settings

if not os.environ.get("TVC_TEST_GPU"):  # most tests hold for a CPU's arithmetic alone
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from oracle import Oracle
from servers import chat_server
from tiny_models import SAVERS, SMOLVLM, save_thinking

import tvc
from tvc.engine import local

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=200,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def quick_collections():
    """Training collects garbage, which takes a second if it must visit every library's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_feature_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TVC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name)) for name, save in SAVERS.items()}


def pytest_generate_tests(metafunc):
    """A test of `folder`, `model` or `oracle` runs on two families, or on those that its `families` mark names."""
    if "folder" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("families")
        metafunc.parametrize("folder", list(mark.args or SAVERS) if mark else ["idefics3", "qwen2_vl"], indirect=True)


@pytest.fixture
def folder(request, folders):
    return folders[request.param]


_load = cache(partial(tvc.load, device="cpu"))
_oracle = cache(Oracle)


@pytest.fixture
def model(folder):
    return _load(folder)


@pytest.fixture
def oracle(folder):
    return _oracle(folder)


@pytest.fixture
def eager(folder):
    return _oracle(folder, attn_implementation="eager")


@pytest.fixture(scope="session")
def qwen(folders):
    return tvc.load(folders["qwen2_vl"], device="cpu")


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return tvc.load(save_thinking(tmp_path_factory.mktemp("thinking")), device="cpu")


@pytest.fixture(scope="session")
def smolvlm():
    return tvc.load(SMOLVLM, device="cpu", dtype="float32")


@pytest.fixture
def logits_seen(monkeypatch):
    """The logits from which the engine samples, by the ids that they follow."""
    seen, sample = {}, local.sample

    def spy(logits, generations, banned):
        for row, generation in zip(logits, generations, strict=True):
            seen[tuple(generation.ids)] = row.float().cpu().clone()
        return sample(logits, generations, banned)

    monkeypatch.setattr(local, "sample", spy)
    return seen


@pytest.fixture
def script(monkeypatch):
    """Puts words in a real model's mouth: the i-th token of any response becomes the i-th of the script.

    After a look or a cue, each further text takes over in turn.
    """

    def install(model, *texts):
        scripts = [model.family.chat.encode(text) for text in texts]
        contexts = {}

        def tokens_before(context):
            """The stretches are the segments that follow the script from its start."""
            count = 0
            for segment in context:
                if isinstance(segment, tuple) and segment == scripts[0][count : count + len(segment)]:
                    count += len(segment)
            return count

        def next_token(generation):
            order = contexts.setdefault(generation.request.context, len(contexts))
            start = tokens_before(generation.request.context) if len(scripts) == 1 else 0
            remaining = scripts[min(order, len(scripts) - 1)][start + len(generation.continuation.ids) :]
            return remaining[0] if remaining else min(model.family.stop_ids)

        monkeypatch.setattr(
            local, "sample", lambda _, generations, __: torch.tensor(list(map(next_token, generations)))
        )

    return install


@pytest.fixture
def browser_page():
    """A page in headless Chromium. `page.asked_for` lists the URLs that it has requested."""
    from playwright.sync_api import sync_playwright

    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.asked_for = []
        page.on("request", lambda sent: sent.url.startswith(("data:", "blob:")) or page.asked_for.append(sent.url))
        yield page


@pytest.fixture
def open_page(browser_page):
    """Opens a file, and fails if the page asks for anything else."""

    def open_page(path):
        browser_page.goto(path.as_uri())
        assert browser_page.asked_for == [path.as_uri()]
        return browser_page

    return open_page


@pytest.fixture
def server():
    with chat_server() as running:
        yield running
