"""Whom a distillation asks, and how often."""

from dataclasses import dataclass

from tvc.core.checks import check_count
from tvc.engine.remote.endpoint import check_endpoint


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    """The teacher. Without a URL it is the local `--model`.

    Attributes:
        teacher: Base URL of an OpenAI-compatible server. Its key is read from TVC_TEACHER_API_KEY.
        teacher_model: The teacher's model name on that server.
        samples: Further replies drawn, at temperature 1, for a problem whose first was rejected.
        max_calls: Stop after this many requests to the teacher, retries included. Run again to go on.
    """

    teacher: str | None = None
    teacher_model: str | None = None
    samples: int = 8
    max_calls: int | None = None

    def __post_init__(self) -> None:
        check_endpoint("teacher", self.teacher, self.teacher_model)
        check_count("samples", self.samples, 0, 64)
        check_count("max_calls", self.max_calls, 0)
