"""What curation keeps, and what it adds."""

from dataclasses import dataclass

from tvc.core.checks import check_count
from tvc.engine.remote.endpoint import MAX_CONCURRENCY, check_endpoint


@dataclass(frozen=True, kw_only=True)
class CurateOptions:
    """Filters and looks.

    Attributes:
        max_reflections: Most reflection markers ("Wait", "Alternatively") in a chain. The default is the paper's.
        exclude: An evaluation set whose images and questions must not be trained on. May be given several times.
        keep_wrong: Keep a trace even if its final answer is not seen to be its gold answer.
        looks: Looks to add to each trace, evenly spaced.
        captioner: Describes the image after each look: the URL of an OpenAI-compatible server, whose key is read
            from TVC_CAPTIONER_API_KEY, or a local model. The default is the `caption` column, if there is one;
            `none` leaves captions out.
        captioner_model: The captioner's model name on that server.
        concurrency: Requests to the captioner at once.
        max_image_tokens: A local captioner's budget for each image.
    """

    max_reflections: int = 25
    exclude: tuple[str, ...] = ()
    keep_wrong: bool = False
    looks: int = 1
    captioner: str | None = None
    captioner_model: str | None = None
    concurrency: int = 8
    max_image_tokens: int | None = None

    def __post_init__(self) -> None:
        check_count("max_reflections", self.max_reflections, 0)
        check_count("looks", self.looks, 0, 64)
        check_count("concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_count("max_image_tokens", self.max_image_tokens, 1)
        if self.captioner_model or "://" in (self.captioner or ""):
            check_endpoint("captioner", self.captioner, self.captioner_model)
