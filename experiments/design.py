"""The ablation's data, models and policies, as `tvc` commands that run in the study's folder."""

import torch

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEST_PROBLEMS, SIDE_PROBLEMS, FEW_PROBLEMS = 400, 200, 96

_TABLES = "--kind table --questions-per-image"
_LONG = "--min-steps 6 --steps 14 --join"
_CURATE = "curate data/long --min-tokens 100 --exclude data/validation --exclude data/test"
# The published run had bfloat16, as the paper's did. A CPU without its instructions would take days over it.
_DTYPE = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
_TRAIN = f"--recipe laptop --validation none --dtype {_DTYPE} --pass-tokens 2048"
_ANSWER = "--max-image-tokens 64 --max-new-tokens 700"

# Every row starts from one model that can read a table, so that rows differ in their looks and not in that luck.
PREPARATION = [
    f"synth --count 600 {_TABLES} 8 --steps 5 --out data/short",
    f"synth --count 96 {_TABLES} 4 {_LONG} --seed 1 --out data/long",
    f"synth --count 64 {_TABLES} 8 {_LONG} --split validation --out data/validation",
    f"synth --count {TEST_PROBLEMS} {_TABLES} 8 {_LONG} --split test --seed 2 --out data/test",
    f"{_CURATE} --captioner none --out data/looks",
    f"{_CURATE} --out data/captioned",
    f"train data/short {_TRAIN} --policy none --out models/reader",
]

# model: (data, layout). All take the same 96 problems in the same 24 steps.
TRAINED = {
    "plain": ("looks", "none"),
    "again": ("looks", "none --seed 1"),  # how much is the luck of one training?
    "move": ("looks", "place=move,pool=1"),
    "append": ("looks", "place=append,pool=1"),
    "defaults": ("captioned", "place=append,pool=4"),
}

_BRIDGE_ONLY = "when=bridge,place=append,show=nothing"
_APPEND = "paper,place=append,pool=1"
# A trained model that has not called for its image by the middle of its chain gets it then.
_PVC = "auto,when=bridge+steps:Halfway,max_looks=1"
# arm: (model, policy, problems)
ARMS = {
    "base": ("base", "none", TEST_PROBLEMS),
    "plain": ("plain", "none", TEST_PROBLEMS),
    "again": ("again", "none", SIDE_PROBLEMS),
    "plain-move": ("plain", "paper,pool=1", TEST_PROBLEMS),
    "plain-move-4": ("plain", "paper", SIDE_PROBLEMS),
    "plain-append": ("plain", _APPEND, SIDE_PROBLEMS),
    "plain-reflection": ("plain", "periodic", SIDE_PROBLEMS),
    "plain-margin": ("plain", f"{_APPEND},when=margin:0.97", SIDE_PROBLEMS),
    "plain-attention": ("plain", f"{_APPEND},when=attention:0.8", SIDE_PROBLEMS),
    "move": ("move", _PVC, TEST_PROBLEMS),
    "move-bridge": ("move", _BRIDGE_ONLY, TEST_PROBLEMS),
    "move-auto": ("move", "auto", SIDE_PROBLEMS),
    "move-2": ("move", f"{_PVC},pool=2", FEW_PROBLEMS),
    "move-4": ("move", f"{_PVC},pool=4", FEW_PROBLEMS),
    "append-auto": ("append", "auto", TEST_PROBLEMS),
    "append": ("append", _PVC, SIDE_PROBLEMS),
    "append-midpoint": ("append", "auto,when=bridge+midpoint,max_looks=1", FEW_PROBLEMS),
    "append-bridge": ("append", f"{_PVC},show=nothing", SIDE_PROBLEMS),
    "append-blank": ("append", f"{_PVC},show=blank", SIDE_PROBLEMS),
    "defaults": ("defaults", "auto", SIDE_PROBLEMS),
}
DIAGNOSED = {"plain": "none", "append": _PVC}


def commands(model):
    """All that follows the preparation for one model."""
    folder = BASE if model == "base" else f"models/{model}"
    if model in TRAINED:
        data, layout = TRAINED[model]
        yield f"train data/{data} {_TRAIN} --model models/reader --policy {layout} --out {folder}"
    if model == "plain":
        yield f"eval data/validation --model {folder} {_ANSWER} --policy none --out runs/pilot"
    # The second run keeps what the first has done, and leaves its own results in the folder.
    for count in sorted({problems for name, _, problems in ARMS.values() if name == model}):
        policies = [policy for name, policy, problems in ARMS.values() if name == model and problems >= count]
        flags = " ".join(f"--policy {policy}" for policy in policies)
        yield f"eval data/test --model {folder} {_ANSWER} {flags} --limit {count} --out runs/{model}"
    if model in DIAGNOSED:
        options = f"--policy {DIAGNOSED[model]} --limit 24 --cuts 4"
        yield f"diagnose data/validation --model {folder} {_ANSWER} {options} --out runs/forgetting-{model}"
