"""SGLang's form, in which each event of a stream repeats all of its choice so far."""

import time
from typing import Any

from engine.text import Tokenizer
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.bodies import GenerateBody, is_batch
from raydeploy.api.dialects.formats.base import Format, event, prompt_scores
from raydeploy.api.dialects.formats.logprobs import for_sglang
from raydeploy.api.dialects.shapes import Ending, Generated, MetaInfo


class GenerateFormat(Format):
    def __init__(self, body: GenerateBody, choices: list[Generation], tokenizer: Tokenizer) -> None:
        super().__init__(body.rid or choices[0].request.id, choices, body.stream)
        self._body, self._tokenizer = body, tokenizer
        self._listed = len(choices) > 1 or is_batch(body.source()[0])
        self._started = time.perf_counter()
        self._scores: dict[int, tuple[list[Any], ...]] = {}
        """Each choice's log-probabilities as last written, which the next event extends."""

    def whole(self) -> Generated | list[Generated]:
        results = [self._result(choice) for choice in self.choices]
        return results if self._listed else results[0]

    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        return event(self._result(choice)) if text or choice.finished else b""

    def _result(self, choice: Generation) -> Generated:
        stream, last = choice.stream, choice.last
        meta = MetaInfo(self.name, _ending(choice), len(choice.request.prompt), len(stream.tokens), last.cached_tokens)
        if choice.finished:
            meta.e2e_latency = time.perf_counter() - self._started
            if last.rounds and last.drafted:
                meta.spec_verify_ct = last.rounds
                meta.spec_num_proposed_drafts = last.drafted
                meta.spec_num_correct_drafts = choice.accepted
                meta.spec_accept_rate = choice.accepted / last.drafted
                meta.spec_accept_length = 1 + choice.accepted / last.rounds
        if self._body.return_logprob:
            self._add_logprobs(choice, meta)
        result = Generated(stream.text, stream.tokens, meta)
        if self._listed:
            result.index = choice.index
        return result

    def _add_logprobs(self, choice: Generation, meta: MetaInfo) -> None:
        body, tokenizer, with_text = self._body, self._tokenizer, self._body.return_text_in_logprobs
        if choice.index not in self._scores:
            tokens, scores = prompt_scores(choice)
            start = body.logprob_start_len if body.logprob_start_len >= 0 else len(tokens)
            self._scores[choice.index] = (*for_sglang(tokenizer, tokens[start:], scores[start:], with_text), [], [])
        prompt, prompt_top, output, output_top = self._scores[choice.index]
        new = slice(len(output), len(choice.stream.tokens))
        chosen, top = for_sglang(tokenizer, choice.stream.tokens[new], choice.logprobs[new], with_text)
        output += chosen
        output_top += top
        meta.input_token_logprobs, meta.output_token_logprobs = prompt, output
        if body.top_logprobs_num:
            meta.input_top_logprobs, meta.output_top_logprobs = prompt_top, output_top


def _ending(choice: Generation) -> Ending | None:
    stream = choice.stream
    if stream.finish_reason == "stop":
        return Ending("stop", matched=stream.matched_stop or stream.tokens[-1])
    if stream.finish_reason == "length":
        return Ending("length", length=len(stream.tokens))
    return None if stream.finish_reason is None else Ending(stream.finish_reason)
