"""Decoding against a second context's prediction. Its twin sequence is batched and cached like any other."""

import math

import torch

from tvc.engine.generation import Generation
from tvc.engine.scheduler import Scheduler

# Only tokens at least this share as likely as the likeliest may gain, or nonsense would.
_LEAST_PLAUSIBLE = 0.1


def _contrasted(leader: Generation, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """(1 + weight) log p - weight log q, up to a constant. The likeliest token is the likeliest that is allowed."""
    request = leader.request
    assert request.contrast
    own[:, [token for token in request.sampling.banned if token < own.shape[1]]] = -torch.inf
    if leader.constraint:
        leader.constraint.restrict(own)
    scores = (1 + request.contrast.weight) * own - request.contrast.weight * other
    scores.masked_fill_(own < own.amax(-1, keepdim=True) + math.log(_LEAST_PLAUSIBLE), -torch.inf)
    early = max(0, request.contrast.delay - len(leader.continuation.ids))
    return torch.cat([own[:early], scores[early:]])


def pair_up(
    logits: torch.Tensor, ready: list[Generation], scheduler: Scheduler[Generation], banned: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, list[Generation]]:
    """(the model's own logits, those to sample from, whose they are), for each pair whose halves have both come.

    A half that is early gives up its place until then.
    """
    plain, rows, sampled = [logits[:0]], [logits[:0].float()], []
    for generation, own in zip(ready, logits.split([1 + len(each.proposal) for each in ready]), strict=True):
        if not (twin := generation.twin):
            plain.append(own)
            rows.append(own.float())
            sampled.append(generation)
        elif twin.waiting_logits is None:
            generation.waiting_logits = own.clone()
        else:
            leader = generation if generation.request.contrast else twin
            first, second = (own, twin.waiting_logits) if leader is generation else (twin.waiting_logits, own)
            plain.append(first)
            rows.append(_contrasted(leader, first.index_fill(1, banned, -torch.inf).float(), second.float()))
            sampled.append(leader)
            twin.waiting_logits = None
            if not twin.pages:
                scheduler.add(twin)
    for generation in ready:
        if generation.waiting_logits is not None:
            scheduler.remove(generation)
    return torch.cat(plain), torch.cat(rows), sampled
