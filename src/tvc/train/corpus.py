"""The training data, checked and laid out before the first step, and kept on disk."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from tvc.core.context import View
from tvc.core.errors import InputError
from tvc.core.images import Picture
from tvc.core.problem import Problem
from tvc.core.progress import progress_bar
from tvc.data.checking import with_pictures
from tvc.data.examples import BadExample, Example, store_image
from tvc.data.source import Data, DataOptions
from tvc.data.traces import read_examples
from tvc.models.family import Family
from tvc.models.language import can_lengthen
from tvc.train.options import TrainOptions
from tvc.train.sequences import sequences
from tvc.train.trainable import TrainingSequence

# At least `curate`'s longest trace with its question, images and caption.
_DEFAULT_LENGTHS = (12_288, 32_768)
_FEWEST_TO_SPLIT, _HELD_OUT_SHARE, _MOST_HELD_OUT = 200, 0.02, 256


class Entry(NamedTuple):
    """One sequence in the corpus's file."""

    offset: int
    tokens: int
    supervised: int


Sample = tuple[Entry, ...]  # one example


@dataclass
class Corpus:
    file: Path
    max_length: int
    training: list[Sample] = field(default_factory=list)
    validation: list[Sample] = field(default_factory=list)
    excluded: Counter[str] = field(default_factory=Counter)
    with_looks: int = 0
    most_looks: int = 0
    fingerprint: str = ""  # of all that the model is shown, wherever the files lie

    def read(self, entry: Entry) -> TrainingSequence:
        with self.file.open("rb") as file:
            file.seek(entry.offset)
            return pickle.load(file)  # written by this run, a moment ago


def build_corpus(data: Data, reading: DataOptions, family: Family, plan: TrainOptions, scratch: Path) -> Corpus:
    least, most = _DEFAULT_LENGTHS
    limit = plan.max_length or min(max(family.context_length, least), most)
    corpus = Corpus(
        scratch / "sequences", limit if can_lengthen(family.text_config) else min(limit, family.context_length)
    )
    with corpus.file.open("wb") as file:
        writer = _Writer(corpus, file, family, plan)
        subjects, corpus.training = writer.add(data, reading, "training")
        if plan.validation not in (None, "none"):
            _, corpus.validation = writer.add(str(plan.validation), replace(reading, limit=None), "validation")
    if plan.validation is None and len(subjects) >= _FEWEST_TO_SPLIT:
        _hold_out(corpus, subjects)
    return corpus


def _hold_out(corpus: Corpus, subjects: list[bytes]) -> None:
    """Examples about the same images stay together, so that validation is on unseen ones."""
    room, held = min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(subjects))), set()
    for subject, count in sorted(Counter(subjects).items()):
        if count <= room:
            held.add(subject)
            room -= count
    pairs = list(zip(subjects, corpus.training, strict=True))
    corpus.validation = [sample for subject, sample in pairs if subject in held]
    corpus.training = [sample for subject, sample in pairs if subject not in held]


class _Writer:
    def __init__(self, corpus: Corpus, file: IO[bytes], family: Family, plan: TrainOptions) -> None:
        self._corpus, self._file = corpus, file
        self._sequences = partial(sequences, family, options=plan.options, policy=plan.look_policy)
        self._longest_token = family.chat.longest_token
        self._digest = hashlib.sha256()

    def add(self, data: Data, reading: DataOptions, role: str) -> tuple[list[bytes], list[Sample]]:
        """(what each example is about, the examples). All are read before a broken one is reported."""
        corpus, subjects, samples = self._corpus, [], []
        broken, first_broken = 0, ""
        for example, pictures in self._with_pictures(data, reading):
            try:
                if isinstance(pictures, InputError):
                    raise pictures
                assert isinstance(example, Example)
                sample = self._store(example, pictures)
            except InputError as error:
                broken += 1
                first_broken = first_broken or (
                    f"Trace {example.id}: {error}" if isinstance(example, Example) else str(error)
                )
                continue
            if sample:
                subject = " ".join(picture.digest for picture in pictures) or example.question
                subjects.append(hashlib.blake2b(subject.encode(), digest_size=8).digest())
                samples.append(sample)
                if role == "training" and pictures and example.looks:
                    corpus.with_looks += 1
                    corpus.most_looks = max(corpus.most_looks, len(example.looks))
        if broken:
            hint = " (`tvc curate` drops such rows)" if samples else ""
            raise InputError(f"{broken:,} of the {role} rows are broken{hint}. The first: {first_broken}")
        if not samples:
            causes = ", ".join(f"{count:,} {reason}" for reason, count in corpus.excluded.items()) or "no rows"
            raise InputError(f"No {role} example is left ({causes}); give other data, or raise --max-length.")
        self._digest.update(role.encode())
        corpus.fingerprint = self._digest.hexdigest()[:16]
        return subjects, samples

    def _store(self, example: Example, pictures: tuple[Picture, ...]) -> Sample:
        corpus = self._corpus
        if not example.finished or not example.response.strip():
            corpus.excluded["unfinished"] += 1
            return ()
        texts = (example.question, example.response, *(turn.text for turn in example.history))
        huge = sum(map(len, texts)) > self._longest_token * corpus.max_length  # and so is never tokenised
        if not huge:
            Problem(
                example.question + example.response + "".join(look.caption for look in example.looks),
                pictures,
                example.history,
            )
        found = [] if huge else self._sequences(example, pictures)
        if huge or any(sequence.tokens > corpus.max_length for sequence in found):
            corpus.excluded["too_long"] += 1
            return ()
        entries = []
        for sequence in found:
            entries.append(Entry(self._file.tell(), sequence.tokens, sequence.supervised))
            pickle.dump(sequence, self._file)
            shown = [
                (part.picture.digest, part.pool, *filter(None, [part.cells])) if isinstance(part, View) else part
                for part in sequence.context
            ]
            self._digest.update(repr((shown, sequence.targets)).encode())
        return tuple(entries)

    def _with_pictures(
        self, data: Data, reading: DataOptions
    ) -> Iterator[tuple[Example | BadExample, tuple[Picture, ...] | InputError]]:
        with progress_bar("Checking") as bar:
            for window in with_pictures(read_examples(data, reading)):
                for _, example, pictures, _ in window:
                    yield example, pictures if isinstance(pictures, InputError) else tuple(map(self._on_disk, pictures))
                bar.update(len(window))

    def _on_disk(self, picture: Picture) -> Picture:
        if not isinstance(picture.content, bytes):
            return picture
        scratch = self._corpus.file.parent
        return replace(picture, content=scratch / store_image(picture.content, scratch))
