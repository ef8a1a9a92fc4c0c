"""The ablation's models and rows, as `tvc` commands that run in the study's folder."""

from typing import NamedTuple

from tvc.engine.cpu.host import has_narrow_instructions

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "{question}\nGive a very brief answer."
# A CPU without bfloat16 instructions would take days over it.
_TRAINING_DTYPE, _TESTING_DTYPE = ("bfloat16", "bfloat16") if has_narrow_instructions() else ("float32", "int16")


class Student(NamedTuple):
    data: str  # `boxes` has the problems' own, and `found` those that `curate` finds without them
    flags: str
    share: float = 1  # of the examples


# In the order in which they run, the most telling first. All take the same problems in the same steps.
STUDENTS = {
    "crop": Student("boxes", ""),
    "equal": Student("boxes", "--policy none --max-image-tokens 192"),  # a page of twice its width gets three tiles
    "plain": Student("boxes", "--policy none"),
    "pooled": Student("boxes", "--policy place=append,pool=4,after=question"),
    "half": Student("boxes", "", share=0.5),
    "whole": Student("boxes", "--policy place=append,pool=1,after=question"),
    "found": Student("found", ""),
}


class Row(NamedTuple):
    label: str
    model: str
    policy: str


ROWS = {
    "base": Row("base", "base", "none,budget=64"),
    "plain": Row("plain SFT", "plain", "none"),
    "equal": Row("plain SFT at equal image tokens", "equal", "none"),
    "zoom": Row("SFT with an untrained zoom", "plain", "zoom,select=zoom:1"),
    "no-pvc": Row("DVR without PVC", "pooled", "auto,show=nothing"),
    "pooled": Row("DVR and PVC, the paper's pooled image", "pooled", "auto"),
    "whole": Row("DVR and PVC, the whole image", "whole", "auto"),
    "crop": Row("DVR and PVC, a crop", "crop", "auto"),
    "half": Row("the same, on half the examples", "half", "auto"),
    "found": Row("the same, without box labels", "found", "auto"),
    "bridge": Row("control: the bridge only", "crop", "auto,show=nothing"),
    "blank": Row("control: a blank crop", "crop", "auto,show=blank"),
    "random": Row("control: a random crop", "crop", "auto,select=random:1"),
}


def drawing(split, count):
    return ["synth", "--kind", "ledger", "--split", split, "--count", count, "--out", f"data/drawn-{split}"]


def curating(problems, out):
    return ["curate", problems, "--zoom", "--model", BASE, "--prompt", PROMPT, "--out", out]


def training(name, seed):
    student = STUDENTS[name]
    settings = f"--recipe laptop --validation none --dtype {_TRAINING_DTYPE} --seed {seed} {student.flags}"
    return ["train", f"data/{name}.jsonl", *settings.split(), "--prompt", PROMPT, "--out", f"models/{name}-{seed}"]


def testing(name, seed, problems, out):
    policies = [flag for row in ROWS.values() if row.model == name for flag in ("--policy", row.policy)]
    model = BASE if name == "base" else f"models/{name}-{seed}"
    settings = ["--dtype", _TESTING_DTYPE, "--max-new-tokens", 64, "--prompt", PROMPT]
    return ["eval", problems, "--model", model, *settings, *policies, "--out", out]
