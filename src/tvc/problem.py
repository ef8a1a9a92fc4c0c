"""What is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvc.errors import InputError
from tvc.images import ImageSource, Picture, load_picture
from tvc.options import check_text

MAX_IMAGES = 64

Images = ImageSource | Sequence[ImageSource] | None


@dataclass(frozen=True, init=False)
class Problem:
    """A question about any number of images."""

    question: str
    images: tuple[ImageSource, ...]

    def __init__(self, question: str, images: Images = None) -> None:
        check_text("question", question)
        several = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        sources = () if images is None else tuple(images) if several else (images,)  # type: ignore[arg-type]
        if not question.strip() and not sources:
            raise InputError("The question is empty and there is no image; give one or both.")
        if len(sources) > MAX_IMAGES:
            raise InputError(f"A problem has {len(sources)} images but the limit is {MAX_IMAGES}; send fewer.")
        object.__setattr__(self, "question", question)
        object.__setattr__(self, "images", sources)

    def pictures(self) -> tuple[Picture, ...]:
        return tuple(load_picture(image) for image in self.images)
