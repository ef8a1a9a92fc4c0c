"""Exact speculative decoding: which proposals are worth their place in a pass, and which of their tokens stand."""

from tvc.engine.generation import Generation
from tvc.engine.proposer import NgramProposer
from tvc.engine.scheduler import Chunk, Scheduler

_MAX_PROPOSAL_TOKENS = 24
_PROMPT_TOKENS_READ = 1024  # the last ones; a chain that is laid out again was learnt as it was written
_ROWS_A_SEQUENCE = 1.35  # its token's arithmetic, and reading its cache


class Speculator:
    def __init__(self, scheduler: Scheduler[Generation], free_rows: int, most_rows: int) -> None:
        self._scheduler, self._free_rows, self._most_rows = scheduler, free_rows, most_rows
        self._proposer = NgramProposer()

    def extend(self, chunks: list[Chunk[Generation]]) -> list[Chunk[Generation]]:
        """The chunks with their proposals."""
        least_chance = self._least_chance(len(chunks))
        spare = self._most_rows - sum(stop - start for _, start, stop in chunks)
        for sequence, _, stop in chunks:
            sequence.proposal, written = [], len(sequence.continuation.ids)
            # The attention's share is measured at one token a pass, and twins keep in step.
            if (
                spare > 0
                and written
                and stop == len(sequence.ids)
                and "attention" not in sequence.signals
                and not sequence.twin
            ):
                most = min(spare, _MAX_PROPOSAL_TOKENS, sequence.request.max_tokens - written - 1)
                proposal = self._proposer.propose(
                    sequence.content_ids, _is_sampled(sequence), least_chance, most, sequence.owner
                )
                sequence.proposal = proposal[: self._scheduler.room_ahead(sequence, len(proposal))]
                spare -= len(sequence.proposal)
        return [Chunk(sequence, start, stop + len(sequence.proposal)) for sequence, start, stop in chunks]

    def has_guesses(self, generations: list[Generation]) -> bool:
        """Whether their last tokens offer a proposal. If so the next probably will, and is worth waiting for."""
        least_chance = self._least_chance(len(generations))
        return len(generations) < self._most_rows and any(
            self._proposer.propose(each.content_ids, _is_sampled(each), least_chance, 1, each.owner)
            for each in generations
        )

    def learn(self, generation: Generation) -> None:
        """From the token that it has just got. A sequence that runs where no draft could fit teaches nothing."""
        if len(self._scheduler.running) < self._most_rows:
            if len(generation.continuation.ids) == 1:
                self._proposer.read(generation.content_ids[-_PROMPT_TOKENS_READ:-1], generation.owner)
            self._proposer.learn(generation.content_ids, _is_sampled(generation), generation.owner)

    def accept(self, generation: Generation) -> bool:
        """Whether the token that it has just got was drafted, so that the pass has computed the next one's logits."""
        if not generation.proposal or generation.proposal.pop(0) != generation.ids[-1]:
            return False
        self._scheduler.confirm(generation)
        return True

    def _least_chance(self, sequences: int) -> float:
        """A guess costs one row, and if it is right saves a share of a whole pass."""
        return sequences / (self._free_rows + _ROWS_A_SEQUENCE * sequences)


def _is_sampled(generation: Generation) -> bool:
    return bool(generation.request.sampling.temperature)
