"""Checks of the engine's figures against the oracle's."""

import numpy as np
import pytest
import torch

from tvc.core.trace import Look, Segment
from tvc.diagnose.reliance import windows_at

QUESTION = "What is shown?"


def assert_logits_match(oracle, logits_seen, images, trace):
    """At the first and the last token of every stretch that follows a look."""
    for index, part in enumerate(trace.parts):
        if isinstance(part, Look):
            ids, features = oracle.rebuild(QUESTION, images, trace.parts[: index + 2])
            expected = oracle.forward(ids, features).logits[0]
            for length in (len(ids) - len(trace.parts[index + 1].ids), len(ids) - 1):
                torch.testing.assert_close(
                    logits_seen[tuple(ids[:length])], expected[length - 1], atol=oracle.tolerance, rtol=0
                )


def assert_reliance_matches(eager, images, trace, reliance, moment=50):
    attention, dependence = [], []
    for index, part in enumerate(trace.parts):
        if isinstance(part, Segment):
            rows = slice(-len(part.ids) - 1, -1)
            ids, features = eager.rebuild("Why?", images, trace.parts[: index + 1])
            seeing = eager.forward(ids, features, output_attentions=True)
            blind = eager.forward(*eager.rebuild("Why?", images, trace.parts[: index + 1], without_images=True))
            is_cell = torch.tensor(ids) == eager.model.config.image_token_id
            attention.append(torch.stack([layer[0].mean(0)[rows][:, is_cell].sum(1) for layer in seeing.attentions], 1))
            p, q = (output.logits[0, rows].double().softmax(-1) for output in (seeing, blind))
            dependence.append((1 - (p * q).sqrt().sum(-1)).sqrt())
    np.testing.assert_allclose(reliance.attention, torch.cat(attention), atol=1e-4)
    np.testing.assert_allclose(reliance.dependence, torch.cat(dependence), atol=1e-4)
    (window,) = windows_at([moment], trace.completion_tokens)
    assert reliance.heat.sum() == pytest.approx(reliance.attention[window].mean(), abs=1e-5)
