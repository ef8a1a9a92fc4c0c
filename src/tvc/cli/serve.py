"""`tvc serve`."""

import signal
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from cyclopts import Group, Parameter

from tvc.cli.output import note
from tvc.cli.shared import DEFAULT_DECODING, DEFAULT_MODEL, DecodingFlags, ModelFlags, open_model
from tvc.policy import parse_policy
from tvc.serve.options import ServeOptions

ServerFlags = Annotated[ServeOptions, Parameter(name="*", group=Group("Server", sort_key=0), negative=None)]
_PLAN = ServeOptions()


def serve(
    *, plan: ServerFlags = _PLAN, model: ModelFlags = DEFAULT_MODEL, decoding: DecodingFlags = DEFAULT_DECODING
) -> None:
    """Answer OpenAI's chat API with look-backs, and show a web page. Decoding options are defaults for requests.

    `tvc serve --policy zoom`
    """
    parse_policy(plan.policy)
    loaded = open_model(model)

    from tvc.serve.run import serve as run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):  # the usual way for a server to end
        run(loaded, plan, note, **asdict(decoding))
