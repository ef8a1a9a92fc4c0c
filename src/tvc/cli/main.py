"""The `tvc` command: its subcommands, and how errors become one line and an exit status."""

import atexit
import gc
import os
import sys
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

app = App(
    name="tvc",
    help="Take-along Visual Conditioning: make a vision-language model look at its image again.",
    help_format="markdown",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(ask)
app.command(evaluate, name="eval", config=fill_from_folder)
app.command(grade)
app.command(compare)
app.command(diagnose, config=fill_from_folder)
app.command(distill, config=fill_from_folder)
app.command(curate)
app.command(synth, config=fill_from_folder)
app.command(train, config=[fill_from_recipe, fill_from_folder])
app.command(serve)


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


def main() -> None:
    # Models write any character, whatever the terminal can show.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(200_000)  # importing transformers makes a million objects, none of them garbage
    status = 1
    # Registered first, so it runs after every library's own clean-up, and skips a second of freeing objects.
    atexit.register(lambda: os._exit(status))
    status = run(sys.argv[1:])
    sys.stdout.flush()
