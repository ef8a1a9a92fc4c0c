"""Where the server listens, and how much it takes on."""

import ipaddress
import os
from dataclasses import dataclass, field

from tvc.core.checks import check_count
from tvc.core.errors import InputError

KEY_VARIABLE = "TVC_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The server.

    Attributes:
        host: The address to listen on. Any but the loopback address needs an API key.
        port: 0 takes a free one.
        api_key: Clients must send this. Prefer TVC_API_KEY in the environment, which other users cannot list.
        name: What clients call the model. The default is `--model`.
        policy: For requests that name none.
        page: Show the web page, if the `page` extra is installed.
        max_queue: Sequences that may wait behind a full batch. Beyond that a request gets 429.
        max_body_mib: A larger request gets 413.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    name: str | None = None
    policy: str = "auto"
    page: bool = True
    max_queue: int = 256
    max_body_mib: int = 32

    def __post_init__(self) -> None:
        check_count("port", self.port, 0, 65_535)
        check_count("max_queue", self.max_queue, 0)
        check_count("max_body_mib", self.max_body_mib, 1)
        if not is_loopback(self.host) and not self.key:
            raise InputError(f"Others could reach a server on {self.host!r}; set {KEY_VARIABLE} or give --api-key.")

    @property
    def key(self) -> str:
        return (self.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
