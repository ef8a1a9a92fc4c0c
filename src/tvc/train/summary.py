"""What a training says of itself, before and after."""

from collections.abc import Callable

from tvc.core.storage import Record
from tvc.train.corpus import Corpus
from tvc.train.history import History
from tvc.train.options import TrainOptions


def announce(tell: Callable[[str], object], plan: TrainOptions, corpus: Corpus, steps: int, done: int) -> None:
    policy = plan.look_policy
    if policy.can_look:
        control = "" if policy.show == "image" else f",show={policy.show}"
        shown = f"select={policy.select}" if policy.select else f"pool={policy.pool}"
        asked = ",after=question" * (policy.after == "question")
        tell(f'Layout: place={policy.place},{shown}{control}{asked}, after the bridge "{policy.bridge_text}"')
    else:
        tell("Layout: none (plain fine-tuning, without bridge, look or caption)")
    if policy.can_look and not corpus.with_looks:
        tell("No example holds a look, so this is plain fine-tuning. `tvc curate` adds looks.")
    left_out = "".join(
        f", {count:,} left out as {reason.replace('_', ' ')}" for reason, count in corpus.excluded.items()
    )
    tell(f"Examples: {len(corpus.training):,} to train on, {len(corpus.validation):,} for validation{left_out}.")
    resumed = f", resuming after step {done:,}" if done else ""
    tell(f"Steps: {steps:,} of {plan.batch_size:,} examples, learning rate {plan.learning_rate:g}{resumed}.")


def summarise(history: History, corpus: Corpus) -> Record:
    (_, losses), (_, validated) = history.curve("loss"), history.curve("validation_loss")
    seconds = sum(history.curve("seconds")[1])
    return {
        "steps": history.step,
        "first_loss": losses[0] if losses else None,
        "last_loss": losses[-1] if losses else None,
        "validation_loss": validated[-1] if validated else None,
        "examples": len(corpus.training),
        "validation_examples": len(corpus.validation),
        "excluded": dict(corpus.excluded),
        "seconds": seconds,
        "examples_per_second": sum(history.curve("examples")[1]) / seconds if seconds else None,
        "tokens_per_second": sum(history.curve("tokens")[1]) / seconds if seconds else None,
    }
