"""`POST /v1/completions`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine.errors import RequestError
from engine.protocol import Logprobs
from engine.sampling_params import MAX_LOGPROBS
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import Dialect
from raydeploy.api.dialects.fields import Unsupported
from raydeploy.api.dialects.logprobs import TextOffsets, finite, prompt_scores, spell, token_name
from raydeploy.api.dialects.neutral import Chat, NeutralRequest, Plan, Prompt
from raydeploy.api.dialects.openai.base import OpenAIBody, OpenAIFormat
from raydeploy.api.dialects.openai.errors import Failure, error_body
from raydeploy.api.dialects.openai.shapes import Completion, TextChoice, TextLogprobs
from raydeploy.api.dialects.sampling import Given
from raydeploy.api.dialects.tokens import read_prompts


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | bool = False
    echo: bool = False

    default_max_tokens = 16
    unsupported: ClassVar[Unsupported] = {**OpenAIBody.unsupported, "suffix": ("",)}

    def to_request(self, defaults: Mapping[str, Any]) -> NeutralRequest:
        top = None if self.logprobs is False else int(self.logprobs)
        own = {"logprobs": Given("logprobs", top)}
        if self.echo and top is not None:
            # `echo` and `prompt_logprobs` both score the prompt. The engine is asked for the longer list.
            asked = self.prompt_logprobs or 0
            if not 0 <= asked <= MAX_LOGPROBS:
                raise RequestError(f"prompt_logprobs must be between 0 and {MAX_LOGPROBS}", "prompt_logprobs")
            own["prompt_logprobs"] = Given("logprobs", max(top, asked))
        return self._request(read_prompts(self.prompt, "prompt"), defaults, **own)


class CompletionFormat(OpenAIFormat):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, plan: Plan) -> None:
        super().__init__(body, plan, text_only=not body.echo)
        prompts = plan.request.source
        assert not isinstance(prompts, Chat)
        self._to_echo = {each.index: prompts[each.index // body.n] for each in self.choices if body.echo}
        self._offsets = [
            TextOffsets(plan.tokenizer, body.skip_special_tokens) for _ in self.choices if self._wants_logprobs
        ]

    def _empty_piece(self, index: int) -> TextChoice:
        return TextChoice(index, "")

    def _prompt_logprobs_chunk(self, choice: Generation) -> bytes:
        return self._chunk(TextChoice(choice.index, "", prompt_logprobs=self._prompt_logprobs(choice)))

    def _pieces(self, choice: Generation, text: str) -> list[TextChoice]:
        piece = self._next_piece(choice, text)
        return [piece] if piece.text or (piece.logprobs and piece.logprobs.tokens) else []

    def _whole_choice(self, choice: Generation) -> TextChoice:
        piece = self._next_piece(choice, choice.stream.text)
        piece.finish_reason = self._finish_reason(choice)
        piece.prompt_logprobs = self._prompt_logprobs(choice)
        return piece

    def _next_piece(self, choice: Generation, text: str) -> TextChoice:
        """All that the choice has not sent yet. The first piece opens with the prompt, if that is echoed."""
        prompt: Prompt = self._to_echo.pop(choice.index, "")
        echo = prompt if isinstance(prompt, str) else spell(self.plan.tokenizer, prompt)
        piece = TextChoice(choice.index, echo + text)
        if not self._wants_logprobs:
            return piece
        offsets = self._offsets[choice.index]
        piece.logprobs = TextLogprobs([], [], [], [])
        if prompt:
            prompt_tokens, scores = prompt_scores(choice, self.plan.request.params.logprobs or 0)
            self._add_logprobs(piece.logprobs, prompt_tokens, scores, offsets.of_prompt(prompt_tokens, echo))
        tokens, output_scores = self._new_scores(choice)
        self._add_logprobs(piece.logprobs, tokens, [*output_scores], offsets.of_output(tokens))
        return piece

    def _add_logprobs(
        self, result: TextLogprobs, tokens: list[int], scores: list[Logprobs | None], offsets: list[int]
    ) -> None:
        tokenizer = self.plan.tokenizer
        result.text_offset += offsets
        for token, score in zip(tokens, scores, strict=True):
            result.tokens.append(token_name(tokenizer, token))
            if score is None:
                result.token_logprobs.append(None)
                result.top_logprobs.append(None)
                continue
            top: dict[str, float] = {}
            for candidate, logprob in (*score.top, (token, score.chosen)):
                top.setdefault(token_name(tokenizer, candidate), finite(logprob))
            result.token_logprobs.append(finite(score.chosen))
            result.top_logprobs.append(top)


COMPLETIONS = Dialect(
    name="complete",
    path="/v1/completions",
    summary="Continue a prompt",
    body=CompletionBody,
    convert=CompletionBody.to_request,
    format=CompletionFormat,
    error_body=error_body,
    reply=Completion[TextChoice],
    events=(Completion[TextChoice], Failure),
    error=Failure,
    example={"prompt": "The sky is blue because", "max_tokens": 32},
)
