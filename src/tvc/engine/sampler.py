"""From logits to tokens, with the rules and the order of `transformers`: penalty, temperature, top-k, top-p."""

import hashlib
from collections import defaultdict

import numpy as np
import torch

from tvc.engine.batch import upload
from tvc.engine.generation import Generation

# Sorting a whole vocabulary is slow, and a nucleus nearly always lies within this many tokens.
_LIKELY_NUCLEUS = 256
NOT_FINITE = -1


def sample(logits: torch.Tensor, generations: list[Generation], banned: torch.Tensor) -> torch.Tensor:
    """One token for each row of `logits`, which is overwritten, or `NOT_FINITE`."""
    logits.index_fill_(1, banned, -torch.inf)
    random_rows, repeats, bans = defaultdict(list), defaultdict(list), []
    for row, generation in enumerate(generations):
        sampling = generation.request.sampling
        bans += [row * logits.shape[1] + token for token in sampling.banned if token < logits.shape[1]]
        if sampling.repetition_penalty != 1:
            repeats[sampling.repetition_penalty].append(np.array(generation.ids) + row * logits.shape[1])
        if sampling.temperature:
            random_rows[sampling.temperature, sampling.top_k, sampling.top_p].append(row)
    if bans:
        logits.view(-1).index_fill_(0, upload(torch.tensor(bans), logits.device), -torch.inf)
    for penalty, seen in repeats.items():
        logits = _penalised(logits.float(), upload(torch.from_numpy(np.concatenate(seen)), logits.device), penalty)
    for row, generation in enumerate(generations):
        if generation.request.sampling.presence_penalty or generation.request.sampling.frequency_penalty:
            _penalise_repeats(logits[row], generation)
        if generation.constraint:
            generation.constraint.restrict(logits[row])
    tokens = likeliest(logits)
    broken = ~logits.gather(1, tokens[:, None])[:, 0].isfinite()
    if random_rows:
        logits.masked_fill_(broken[:, None], 0)
    for settings, rows in random_rows.items():
        draws = torch.tensor([_uniform(generations[row]) for row in rows], dtype=torch.float64)
        own = slice(None) if len(rows) == len(logits) else upload(torch.tensor(rows), logits.device)
        tokens[own] = _draw(logits[own], upload(draws, logits.device), *settings)
    return tokens.masked_fill(broken, NOT_FINITE)


def likeliest(scores: torch.Tensor) -> torch.Tensor:
    """On a CPU, NumPy finds the maximum several times faster than torch."""
    return scores.argmax(-1) if scores.is_cuda else torch.from_numpy(scores.float().numpy().argmax(-1))


def _penalised(logits: torch.Tensor, seen: torch.Tensor, penalty: float) -> torch.Tensor:
    """`seen` index the flattened logits."""
    scores = logits.take(seen)
    return logits.put_(seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def _penalise_repeats(logits: torch.Tensor, generation: Generation) -> None:
    """OpenAI's two penalties, which count only the reply."""
    sampling = generation.request.sampling
    if written := [*sampling.written, *generation.continuation.ids]:
        tokens, counts = (upload(each, logits.device) for each in torch.tensor(written).unique(return_counts=True))
        logits[tokens] -= (sampling.presence_penalty + sampling.frequency_penalty * counts).to(logits.dtype)


def _uniform(generation: Generation) -> float:
    sampling = generation.request.sampling
    counter = f"{sampling.seed} {sampling.first_index + len(generation.continuation.ids)}"
    return (int.from_bytes(hashlib.blake2b(counter.encode(), digest_size=6).digest()) + 0.5) / 2**48


def _draw(logits: torch.Tensor, draws: torch.Tensor, temperature: float, top_k: int, top_p: float) -> torch.Tensor:
    """Inverse-CDF sampling: one uniform number a token, so that no generator's state has to follow a sequence."""
    logits = logits.float()
    candidates = None
    if top_k:
        logits, candidates = logits.topk(min(top_k, logits.shape[1]))
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)).softmax(-1)
    if top_p < 1:
        if candidates is None:
            probabilities, candidates = _sort_nucleus(probabilities, top_p)
        mass_before = probabilities.cumsum(-1, dtype=torch.float64) - probabilities
        probabilities[:, 1:] *= mass_before[:, 1:] < top_p
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0]


def _sort_nucleus(probabilities: torch.Tensor, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    likely, candidates = probabilities.topk(min(_LIKELY_NUCLEUS, probabilities.shape[1]))
    if (likely.sum(-1, dtype=torch.float64) >= top_p).all():
        return likely, candidates
    return probabilities.sort(descending=True)
