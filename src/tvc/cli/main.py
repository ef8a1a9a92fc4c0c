"""The `tvc` command: its subcommands, and how errors become one line and an exit status."""

import atexit
import gc
import logging
import os
import sys
import threading
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from tvc.cli.ask import ask
from tvc.cli.data import curate, distill, synth
from tvc.cli.diagnose import diagnose
from tvc.cli.evaluate import compare, evaluate, grade
from tvc.cli.output import note
from tvc.cli.serve import serve
from tvc.cli.shared import fill_from_folder
from tvc.cli.train import fill_from_recipe, train
from tvc.core.errors import InputError, ServerFailure, first_line

_INTERRUPTED = threading.Event()

_POLICIES = """
**Policies.** `zoom` looks closer at small print. `contrast` keeps a description to its picture. `paper` and `periodic`
look again in a long chain. `none` is the baseline, and `auto` does as the model was trained to.

Keys follow a preset, as in `paper,when=every:256,max_looks=2`: `when`, `place`, `pool`, `select`, `show`, `after`,
`max_looks`, `bridge`, `budget`, `contrast`, `contrast_from` and `large`. docs/policies.md explains them.
"""

app = App(
    name="tvc",
    help="Take-along Visual Conditioning: make a vision-language model look at its image again.",
    help_format="markdown",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
# In the order of use.
app.command(ask, sort_key=0, help_epilogue=_POLICIES)
app.command(evaluate, name="eval", config=fill_from_folder, sort_key=1, help_epilogue=_POLICIES)
app.command(diagnose, config=fill_from_folder, sort_key=2, help_epilogue=_POLICIES)
app.command(serve, sort_key=3, help_epilogue=_POLICIES)
app.command(grade, sort_key=4)
app.command(compare, sort_key=5)
app.command(synth, config=fill_from_folder, sort_key=6)
app.command(distill, config=fill_from_folder, sort_key=7)
app.command(curate, sort_key=8)
app.command(train, config=[fill_from_recipe, fill_from_folder], sort_key=9)


def run(arguments: Sequence[str]) -> int:
    """0 when done, 1 when failed or incomplete, 2 for bad usage or input."""
    try:
        return app(list(arguments), exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        return _fail(2, f"{error} See --help.")
    except InputError as error:
        return _fail(2, str(error))
    except ServerFailure as error:
        return _fail(1, f"{error} A job with --out resumes.")
    except KeyboardInterrupt:
        _INTERRUPTED.set()
        return _fail(1, "Interrupted; run the same command again, and a job with --out resumes.")
    except BrokenPipeError:  # as in `tvc ask ... | head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(1, f"{error}. Fix that and run the command again; finished work is kept.")
    except Exception as error:
        if os.environ.get("TVC_DEBUG"):
            raise
        return _fail(1, f"{type(error).__name__}: {first_line(error)}. Set TVC_DEBUG=1 for a traceback.")


def _fail(status: int, message: str) -> int:
    note(f"tvc: {' '.join(message.split())}")
    return status


def tune_process() -> None:
    gc.set_threshold(200_000)  # importing transformers makes a million objects, none of them garbage
    # Threads that spin for long while they wait would starve another job on the same cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def main() -> None:
    # Models write any character, whatever the terminal can show.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    tune_process()
    (log := logging.getLogger("tvc")).setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    status = 1
    # Registered first, so it runs after every library's own clean-up, and skips a second of freeing objects.
    atexit.register(lambda: os._exit(status))
    status = run(sys.argv[1:])
    sys.stdout.flush()
    if _INTERRUPTED.is_set():  # Python would wait for threads whose calls the user has given up
        os._exit(status)
