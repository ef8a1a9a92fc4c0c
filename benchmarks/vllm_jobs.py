"""The peer for jobs of many problems: what a careful user would write on vLLM's in-process class.

Prefix caching is on, each stage is one batch, and a chain that several responses share is written once.
It is told where tvc's looks fell and how long each reply was, which costs it nothing.
"""

import json
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from shared import DESCRIBE, draw_chart, serve_contestants
from turns import on_the_clock
from vllm import LLM, SamplingParams


class Peer:
    def __init__(self, model, dtype, problems):
        settings = {"max_model_len": 1024, "block_size": 32, "limit_mm_per_prompt": {"image": 2}}
        self.engine = LLM(model, dtype=dtype, enable_prefix_caching=True, skip_mm_profiling=True, **settings)
        tokenizer = self.engine.get_tokenizer()
        self.encode, self._marker = tokenizer.encode, tokenizer.convert_tokens_to_ids("<image>")
        self.rows = [json.loads(line) for line in Path(problems).read_text().splitlines()]
        self._images = [Image.open(Path(problems).with_name(row["image"])) for row in self.rows] + [draw_chart(-1)[0]]
        self.seeing, self.blind = (
            self.encode(f"<|im_start|>User:{shown}{DESCRIBE}<end_of_utterance>\nAssistant:")
            for shown in ("<image>", " ")
        )
        self.generate([(-1, self.seeing, 16)])  # warms up, on a chart of its own

    def generate(self, requests, **sampling):
        """The ids of each request's samples. A request is (problem, context, tokens), and equal ones run once."""
        keys = [(problem if self._marker in ids else None, tuple(ids), tokens) for problem, ids, tokens in requests]
        distinct = [key for key in dict.fromkeys(keys) if key[2] > 0]
        outputs = self.engine.generate(
            [self._prompt(problem, ids) for problem, ids, _ in distinct],
            [SamplingParams(max_tokens=tokens, **{"temperature": 0} | sampling) for *_, tokens in distinct],
            use_tqdm=False,
        )
        written = {
            key: [list(each.token_ids) for each in own.outputs] for key, own in zip(distinct, outputs, strict=True)
        }
        return [written.get(key, [[]]) for key in keys]

    def _prompt(self, problem, ids):
        shown = ids.count(self._marker)
        images = {"multi_modal_data": {"image": [self._images[problem]] * shown}} if shown else {}
        named = {"multi_modal_uuids": {"image": [str(problem)] * shown}} if shown else {}
        return {"prompt_token_ids": list(ids), **images, **named}


@contextmanager
def _timed(**settings):
    peer = Peer(**settings)
    with on_the_clock() as result:
        yield peer, result
    peer.engine.llm_engine.engine_core.shutdown()


def branch_and_answer(chain_tokens, branches, **settings):
    """Each chart is described once. A branch keeps the start of that, inserts a look, goes on, and is then cued."""
    with _timed(**settings) as (peer, result):
        chains = peer.generate([(problem, peer.seeing, tokens) for problem, tokens in enumerate(chain_tokens)])
        contexts, replies = [], [chains[each["problem"]][0][: each["kept"]] for each in branches]
        for each, kept in zip(branches, replies, strict=True):
            contexts.append((peer.seeing if each["sees"] else peer.blind) + kept + peer.encode(each["look"]))
        for stage in ("further", "answer"):
            for each, context in zip(branches, contexts, strict=True):
                if stage == "answer":
                    context += peer.encode(f"\nQuestion: {peer.rows[each['problem']]['question']}\nAnswer:")
            requests = [
                (each["problem"], context, each[stage]) for each, context in zip(branches, contexts, strict=True)
            ]
            for context, reply, (ids,) in zip(contexts, replies, peer.generate(requests), strict=True):
                context += ids
                reply += ids
    return result | {"ids": replies}


def distill(samples, tokens, **settings):
    """Every greedy reply counts as rejected, so each problem is then sampled."""
    with _timed(**settings) as (peer, result):
        requests = [(problem, peer.seeing, tokens) for problem in range(len(peer.rows))]
        written = peer.generate(requests) + peer.generate(requests, temperature=1, n=samples)
    return result | {"tokens": sum(len(ids) for own in written for ids in own)}


if __name__ == "__main__":
    serve_contestants(globals())
