"""What is asked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

from tvc.core.checks import check_text
from tvc.core.context import LookView
from tvc.core.documents import check_pages, load_pages
from tvc.core.errors import InputError
from tvc.core.images import ImageSource, Picture

MAX_IMAGES = 64
ROLES = ("system", "user", "assistant")

Images = ImageSource | Sequence[ImageSource] | None


@dataclass(frozen=True)
class Turn:
    """A message that came before the question."""

    role: str
    text: str
    images: int = 0  # how many of the problem's images, in order, it holds
    image_offsets: tuple[int, ...] = ()  # where each stands in the text; by default they stand before it
    learnt: bool = field(default=True, repr=False)  # in training, if it is the assistant's

    def around_images(self) -> list[str]:
        """The text before the first image, between them, and after the last."""
        cuts = [0, *(self.image_offsets or [0] * self.images)[: self.images], len(self.text)]
        return [self.text[start:stop] for start, stop in pairwise(cuts)]

    def parts[T](self, images: Iterator[T]) -> list[str | T]:
        """Text and images in turn. It takes its own from `images`."""
        first, *rest = self.around_images()
        return [first, *(part for text in rest for part in (next(images), text))]


@dataclass(frozen=True, init=False)
class Problem:
    """A question about any number of images. It holds those that the turns of `history` do not."""

    question: str
    images: tuple[ImageSource, ...]
    history: tuple[Turn, ...]
    image_offsets: tuple[int, ...]  # as in a turn
    boxes: tuple[LookView, ...]  # where its answer stands, if that is known

    def __init__(
        self,
        question: str,
        images: Images = None,
        history: Sequence[Turn] = (),
        image_offsets: Sequence[int] = (),
        boxes: Sequence[LookView] = (),
    ) -> None:
        check_text("question", question)
        for turn in history:
            if not isinstance(turn, Turn) or turn.role not in ROLES:
                raise InputError(f"The history holds {turn!r:.60}; give a tvc.Turn of role {', '.join(ROLES)}.")
            check_text(f"{turn.role} message", turn.text)
        check_text("conversation", "".join(turn.text for turn in history))
        several = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        sources = () if images is None else tuple(images) if several else (images,)  # type: ignore[arg-type]
        if not question.strip() and not sources:
            raise InputError("The question is empty and there is no image; give one or both.")
        if sum(not isinstance(source, Picture) for source in sources) > MAX_IMAGES:
            raise InputError(f"A problem has {len(sources)} images but the limit is {MAX_IMAGES}; send fewer.")
        if sum(turn.images for turn in history) > len(sources):
            raise InputError(f"The history shows more than the {len(sources)} images given; give them all.")
        object.__setattr__(self, "image_offsets", tuple(image_offsets))
        object.__setattr__(self, "boxes", tuple(boxes))
        object.__setattr__(self, "history", tuple(history))
        object.__setattr__(self, "question", question)
        object.__setattr__(self, "images", sources)

    def pictures(self) -> tuple[Picture, ...]:
        is_loaded = all(isinstance(image, Picture) for image in self.images)
        return (self if is_loaded else self.loaded()).images  # type: ignore[return-value]

    def turns(self, message: str, system: str | None) -> list[Turn]:
        """The conversation in which the question is worded as `message`. The history's own system prompt wins."""
        shift = message.find(self.question)  # an image within the question stays there
        offsets = tuple(offset and offset + shift for offset in self.image_offsets) if shift >= 0 else ()
        images = len(self.images) - sum(turn.images for turn in self.history)
        turns = [*self.history, Turn("user", message, images, offsets)]
        return turns if system is None or turns[0].role == "system" else [Turn("system", system), *turns]

    def loaded(self, pages: list[list[Picture]] | None = None) -> "Problem":
        """With every image read, and each document's pages in its place. A caller may have read those `pages`."""
        pages = pages or [[image] if isinstance(image, Picture) else load_pages(image) for image in self.images]
        check_pages(max(1, sum(map(len, pages))), "The problem")
        counts, turns = map(len, pages), []
        own = Turn("user", self.question, len(pages) - sum(turn.images for turn in self.history), self.image_offsets)
        for turn in (*self.history, own):
            sizes = list(islice(counts, turn.images))
            offsets = tuple(
                offset for offset, size in zip(turn.image_offsets, sizes, strict=False) for _ in range(size)
            )
            turns.append(replace(turn, images=sum(sizes), image_offsets=offsets))
        return Problem(
            self.question, [page for each in pages for page in each], turns[:-1], turns[-1].image_offsets, self.boxes
        )
