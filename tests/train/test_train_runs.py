"""Training as a job: several processes, kills, resuming and bad input."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from traces import QUESTION, rows, weights_of

import tvc
from tvc.cli.main import run
from tvc.train import checkpoints
from tvc.train.options import TrainOptions, given_settings
from tvc.train.run import train
from tvc.train.trainer import Trainer


@pytest.fixture
def job(folders, tmp_path):
    """Trains into a folder of that name: three epochs of seven examples, with a short last batch."""
    data = rows(tmp_path, 7)

    def start(name, **changes):
        settings = {"model": str(folders["qwen2_vl"]), "batch_size": 3, "policy": "paper", "learning_rate": 1e-3}
        return train(data, tmp_path / name, **settings | changes)

    start.arguments = ["train", str(data), "--model", str(folders["qwen2_vl"]), "--batch-size", "3", "--json"]
    start.arguments += ["--policy", "paper", "--learning-rate", "1e-3"]
    return start


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)


def fail_at(monkeypatch, step, failure):
    """Calls `failure(learner)` before that step."""
    taken, real = [], Trainer.step

    def counted(trainer, *given):
        taken.append(1)
        if len(taken) == step:
            failure(trainer)
        return real(trainer, *given)

    monkeypatch.setattr(Trainer, "step", counted)


@pytest.mark.parametrize("flags", [[], ["--fsdp"], ["--fsdp", "--lora-rank", "2", "--gradient-checkpointing", "on"]])
def test_two_processes_give_the_weights_of_one(job, folders, tmp_path, flags):
    """One step has a single example, one example has no image, and the run resumes from one process's checkpoint."""
    settings = {"lora_rank": 2 * ("--lora-rank" in flags), "validation": str(tmp_path / "traces.jsonl")}
    alone = job("one", **settings)
    with pytest.MonkeyPatch.context() as patch:
        fail_at(patch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
        assert job("two", **settings)["steps"] == 1
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    more = ["--out", str(tmp_path / "two"), "--validation", settings["validation"], "--save-minutes", "0", *flags]
    done = subprocess.run([*launcher, "-m", "tvc", *job.arguments, *more], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    together = json.loads(done.stdout)
    for name in ("steps", "last_loss", "validation_loss"):
        assert together[name] == pytest.approx(alone[name], rel=1e-4)
    start, one, two = (weights_of(folder) for folder in (folders["qwen2_vl"], tmp_path / "one", tmp_path / "two"))
    apart, moved = (torch.cat([(one[name] - other[name]).flatten() for name in one]).norm() for other in (two, start))
    assert apart < 2e-3 * moved


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(job, tmp_path):
    unbroken, out = job("unbroken", epochs=12), tmp_path / "killed"
    command = [sys.executable, "-m", "tvc", *job.arguments, "--out", str(out), "--epochs", "12", "--save-minutes", "0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (out / "checkpoints" / "step-5").exists():  # in the second epoch, and while it is written
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    assert not (out / "config.json").exists()
    assert len(list(out.glob("checkpoints/*"))) <= 3
    assert job("killed", epochs=12)["last_loss"] == unbroken["last_loss"]
    assert_same_weights(tmp_path / "unbroken", out)
    assert [json.loads(line)["step"] for line in (out / "log.jsonl").open()] == list(range(1, 37))
    assert not (out / "checkpoints").exists()


@pytest.mark.parametrize("rank", [0, 2])
def test_sigterm_saves_and_the_run_resumes_exactly(job, tmp_path, monkeypatch, rank):
    job("unbroken", lora_rank=rank)
    fail_at(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGTERM))
    stopped = job("out", lora_rank=rank)
    assert (stopped["steps"], stopped["complete"]) == (4, False)
    assert job("out", lora_rank=rank)["steps"] == 9
    assert_same_weights(tmp_path / "unbroken", tmp_path / "out")


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_two_good_checkpoints(job, tmp_path, monkeypatch, capsys):
    job("unbroken")
    fail_at(monkeypatch, 5, lambda trainer: trainer.trainable.head.weight.data.fill_(torch.nan))
    assert run([*job.arguments, "--out", str(tmp_path / "out"), "--save-minutes", "0"]) == 1
    assert "not finite at step 5; the checkpoint of step 4 is kept" in capsys.readouterr().err
    assert sorted(folder.name for folder in tmp_path.glob("out/checkpoints/*")) == ["step-3", "step-4"]

    damaged = checkpoints.folder_of(tmp_path / "out", 4)
    next(damaged.glob("*.distcp")).write_bytes(b"")
    with pytest.raises(tvc.InputError, match="step-4 is damaged"):
        job("out")
    shutil.rmtree(damaged)
    job("out")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "out")


def test_only_a_run_that_diverged_may_go_on_at_another_rate(job, monkeypatch):
    fail_at(monkeypatch, 3, lambda trainer: trainer.trainable.head.weight.data.fill_(torch.nan))
    assert job("out", save_minutes=0)["diverged"]
    assert job("out", learning_rate=1e-4)["complete"]
    with pytest.raises(tvc.InputError, match=r"learning_rate 0\.0001, not 0\.001"):
        job("out")


def test_a_validation_that_a_signal_cut_short_is_taken_again(job, tmp_path, monkeypatch):
    settings, calls, validate = {"validation": str(tmp_path / "traces.jsonl"), "epochs": 1}, [], Trainer.validate
    unbroken = job("unbroken", **settings)

    def signalled(*given):
        calls.append(1)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return validate(*given)

    monkeypatch.setattr(Trainer, "validate", signalled)
    assert not job("out", **settings)["complete"]
    assert job("out", **settings)["validation_loss"] == unbroken["validation_loss"]


def test_a_failure_while_the_model_is_written_loses_no_step(job, tmp_path, monkeypatch):
    job("unbroken")
    with monkeypatch.context() as patch:
        patch.setattr("tvc.train.loop._AT_RISK_S", 0)
        patch.setattr("tvc.train.storage.export", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job("out")
    monkeypatch.delattr(Trainer, "step")
    job("out")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "out")


def test_a_finished_run_is_not_repeated_and_refuses_other_settings(job, tmp_path, monkeypatch):
    summary = job("out")
    identity = tvc.load(tmp_path / "out", device="cpu").family.checkpoint.identity()
    monkeypatch.delattr(Trainer, "step")
    assert job("out", pass_tokens=64) == summary
    assert tvc.load(tmp_path / "out", device="cpu").family.checkpoint.identity() == identity
    with pytest.raises(tvc.InputError, match="epochs 3, not 4"):
        job("out", epochs=4)
    rows(tmp_path, 6)
    with pytest.raises(tvc.InputError, match="was run with data"):
        job("out")


def test_overlong_and_truncated_examples_are_counted_and_never_cut(job, tmp_path):
    long = {"question": QUESTION, "image": "0.png", "response": "The bar is tall. " * 30}
    rows(tmp_path, 2, extra=[long, long | {"response": "x" * 10**6}, long | {"finish_reason": "length"}])
    summary = job("out", max_length=200, epochs=1)
    assert (summary["examples"], summary["excluded"]) == (2, {"too_long": 2, "unfinished": 1})
    with pytest.raises(tvc.InputError, match=r"No training example is left \(4 too_long"):
        job("none", max_length=20)


def test_an_example_beyond_the_context_trains_and_widens_it(job, tmp_path):
    rows(tmp_path, 1, extra=[{"question": QUESTION, "response": "7 " * 1100}])
    assert job("out", epochs=1)["examples"] == 2
    assert tvc.load(tmp_path / "out", device="cpu").family.context_length > 2200


def test_broken_data_and_a_full_disk_are_refused_before_the_first_step(job, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "step")
    (tmp_path / "6.png").write_bytes((tmp_path / "6.png").read_bytes()[:200])
    rows(tmp_path, 7, extra=[{"question": QUESTION, "response": ""}])
    with pytest.raises(tvc.InputError, match=r"2 of the training rows are broken.*Trace 7: .*6\.png.* is damaged"):
        job("out")
    rows(tmp_path, 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**6))
    with pytest.raises(tvc.InputError, match="GB free"):
        job("out")


def test_sharegpt_with_images_in_its_cells_trains_like_our_own_traces(job, folders, tmp_path):
    from tvc.core.images import data_url

    rows(tmp_path, 1)
    job("ours", epochs=1)
    reply = "The bar is tall.\nLet me see the image again:<image>\nA chart. Wait, it is not clear. The answer is 5."
    turns = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]},
        {"from": "gpt", "value": reply},
    ]
    image = data_url("image/png", (tmp_path / "0.png").read_bytes())
    settings = {"model": str(folders["qwen2_vl"]), "policy": "paper", "learning_rate": 1e-3, "epochs": 1}
    train([{"conversations": turns, "images": [image, image]}], tmp_path / "theirs", **settings)
    assert_same_weights(tmp_path / "ours", tmp_path / "theirs")


def test_flags_override_a_recipe_even_with_their_default(job, tmp_path, capsys):
    (tmp_path / "recipe.toml").write_text("Epochs = 1\r\nweight-decay = 0.25\r\nfsdp = true", "utf-8-sig")
    arguments = [*job.arguments, "--recipe", str(tmp_path / "recipe.toml"), "--out", str(tmp_path / "out")]
    assert run([*arguments, "--epochs", "3"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["steps"] == 9
    assert "Layout: place=move,pool=4" in printed.err
    assert json.loads((tmp_path / "out" / "settings.json").read_text())["fixed"]["weight_decay"] == 0.25


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("epoch = 1", "did you mean 'epochs'"),
        ("epochs = ", "write it as TOML"),
        ("learning_rate = nan", "learning_rate is nan"),
        ("batch_size = '8'", "batch_size is '8'"),
        ("policy = 'place=there'", "Unknown place"),
        ("model = 3", "must be text"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, capsys, content, cause):
    (tmp_path / "recipe.toml").write_text(content)
    assert run(["train", "data", "--out", str(tmp_path / "out"), "--recipe", str(tmp_path / "recipe.toml")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["paper-7b", "paper-72b"])
def test_the_papers_recipes_hold_its_settings(name):
    plan = TrainOptions(**given_settings(name, {}))
    assert (plan.epochs, plan.batch_size, plan.learning_rate, plan.look_policy.place) == (5, 256, 2e-5, "move")
    assert name.removeprefix("paper").upper() in plan.model


def test_running_out_of_memory_saves_the_steps_before_it(job, tmp_path, monkeypatch):
    def exhaust(_):
        raise torch.OutOfMemoryError

    job("unbroken")
    fail_at(monkeypatch, 5, exhaust)
    with pytest.raises(torch.OutOfMemoryError):
        job("out")
    assert len(list((tmp_path / "out" / "checkpoints").iterdir())) == 1
    job("out")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "out")


def test_a_model_is_asked_with_the_prompts_that_it_was_trained_with(job, tmp_path):
    job("out", prompt="reason", system="Be brief.", max_steps=1)
    model = tvc.load(tmp_path / "out", device="cpu")
    assert (model.settle({}).prompt, model.settle({}).system) == ("reason", "Be brief.")
    assert model.settle({"prompt": "{question}"}).prompt == "{question}"
    first_release = {"format_version": 1, "policy": "paper", "max_image_tokens": 64, "thinking": "auto"}
    (tmp_path / "out" / "tvc.json").write_text(json.dumps(first_release))
    assert tvc.load(tmp_path / "out", device="cpu").settle({}).prompt is None


def test_the_trainer_sees_a_transparent_figure_on_white(folders, tmp_path):
    losses = []
    for name, background in (("clear", (0, 0, 0, 0)), ("white", "white")):
        image = Image.new("RGBA", (56, 56), background)
        image.paste("black", (10, 10, 20, 40))
        image.save(path := tmp_path / f"{name}.png")
        data = [{"question": "What?", "image": str(path), "response": "A bar."}]
        losses.append(train(data, tmp_path / name, model=str(folders["qwen2_vl"]), max_steps=1)["first_loss"])
    assert losses[0] == losses[1]


def test_training_further_keeps_the_prompts_and_a_plain_control_stays_plain(job, tmp_path):
    job("first", prompt="reason", system="Be brief.", policy="none", max_steps=1)
    job("second", model=str(tmp_path / "first"), policy="auto", max_steps=1)
    model = tvc.load(tmp_path / "second", device="cpu")
    assert (model.settle({}).prompt, model.settle({}).system, model.usual_look()) == ("reason", "Be brief.", "periodic")
