"""What an adaptive trigger costs while it does not fire. The triggers take turns, so drift falls on all alike."""

import statistics
import time
from contextlib import ExitStack

import cyclopts
from shared import SMOLVLM, draw_chart, print_table

import tvc
from tvc.core.reply import ReplyState
from tvc.engine.protocol import Request
from tvc.policy.look_scheduler import LookScheduler

POLICIES = ("none", "when=margin:1e-9", "when=attention:1e-9")


def decode_seconds(model, contexts, policy, tokens):
    """The engine's steps and the watcher's work, after the prefill. No reply ends early."""
    engine, watchers = model.engine, [LookScheduler(tvc.parse_policy(policy), ReplyState()) for _ in contexts]
    with ExitStack() as stack:
        replies = [
            stack.enter_context(engine.generate(Request(each, 2 * tokens), watchers[0].signals)) for each in contexts
        ]
        while not all(reply.ids for reply in replies):
            engine.step()
        start = time.perf_counter()
        for _ in range(tokens):
            engine.step()
            for look_scheduler, reply in zip(watchers, replies, strict=True):
                piece = model.family.chat.decode(reply.ids[-1:])
                assert not look_scheduler.before(piece)
                look_scheduler.after(piece, reply.margins, reply.image_shares)
        return time.perf_counter() - start


def compare(cases: tuple[tuple[int, int], ...] = ((1, 300), (1, 4000), (32, 300)), tokens: int = 64, rounds: int = 7):
    """Each of `cases` is a batch size and a length of context."""
    model, rows = tvc.load(SMOLVLM, speculate="off"), []
    model.family.stop_ids = frozenset()
    for batch, length in cases:
        questions = [f"{index}" + " and" * (length - 80) for index in range(batch)]
        problems = [tvc.Problem(question, draw_chart(0)[0]) for question in questions]
        contexts = [model.renderer(problem, tvc.Options(max_image_tokens=64)).prompt for problem in problems]
        times = [[decode_seconds(model, contexts, policy, tokens) for policy in POLICIES] for _ in range(rounds)]
        slower = [f"{statistics.median(each[at] / each[0] for each in times) - 1:+.1%}" for at in (1, 2)]
        rows.append([batch, length, batch * tokens / statistics.median(each[0] for each in times), *slower])
    print_table(["batch", "context", "tokens/s", "time with margin", "time with attention"], rows)


if __name__ == "__main__":
    cyclopts.run(compare)
