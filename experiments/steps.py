"""A trigger for the drawn chains. `midpoint` often falls inside a step, where the training data never has a look."""

import re


class Halfway:
    """Between the two halves of the steps. Later steps are longer, so that is before the middle token."""

    needs_draft = True
    waits_for_sentence = False

    def fires(self, progress):
        return progress.token_index >= 3 / 8 * progress.draft_tokens > 0 and re.search(r"now \d+\.$", progress.text)
