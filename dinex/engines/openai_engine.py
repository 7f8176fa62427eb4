"""Generation by any server of OpenAI's chat completions API."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from dinex.data.schema import Completion
from dinex.engines.base import Instruction, Sampling, create_chat_messages
from dinex.engines.chat_requests import RequestBuilder
from dinex.engines.chat_responses import ChatResponse, classify_rejection
from dinex.engines.completions import FailedCompletion, FailureReason, parse_completion
from dinex.engines.endpoint_client import EndpointClient, RejectedRequest
from dinex.engines.endpoint_config import ApiKey, EndpointConfig, read_api_key
from dinex.engines.event_loop import RequestLoop
from dinex.engines.usage import UsageRecorder
from dinex.errors import RunError

# This many consecutive empty completions indicate a server fault, not a problem with the rows.
_MAX_CONSECUTIVE_EMPTY = 8
_CONTROL_TEXT = "The sky is blue."


class OpenAiEngine:
    """Sends one request for each text, and adapts its parameters to what the endpoint accepts.

    `api_key` defaults to that of a command with no other endpoint. `check_model` receives the
    model name that each response reports, and raises to abort the run. `stall_timeout_seconds`
    limits how long requests are retried without any usable response.
    """

    def __init__(
        self,
        model: str,
        config: EndpointConfig,
        stall_timeout_seconds: float,
        api_key: ApiKey | None = None,
        check_model: Callable[[str], None] | None = None,
        usage_recorder: UsageRecorder | None = None,
    ) -> None:
        self._url, self._check_model = config.base_url, check_model
        self._usage_recorder = usage_recorder
        api_key = api_key or read_api_key(config)
        self._client = EndpointClient(config, api_key, stall_timeout_seconds)
        self._builder = RequestBuilder(model, config)
        self._request_slots = asyncio.Semaphore(config.concurrency)
        self._control_lock = asyncio.Lock()
        self._loop = RequestLoop()

    def generate(
        self,
        texts: Sequence[str],
        max_new_tokens: int,
        instruction: Instruction | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Implement `Engine.generate`."""

        def build_body(seed: int | None, text: str) -> dict[str, Any]:
            temperature = sampling.temperature if sampling else 0
            messages = create_chat_messages(text, instruction)
            return self._builder.build_body(messages, max_new_tokens, temperature, seed)

        seeds: Sequence[int | None] = sampling.seeds if sampling else [None] * len(texts)
        start_time = time.monotonic()
        completions = self._loop.gather_requests(
            self._complete_text(text, functools.partial(build_body, seed), start_time)
            for text, seed in zip(texts, seeds, strict=True)
        )
        for completion, repeats in itertools.groupby(completions):
            if completion == Completion("") and len(list(repeats)) >= _MAX_CONSECUTIVE_EMPTY:
                raise RunError(
                    f"{self._url} returned {_MAX_CONSECUTIVE_EMPTY} consecutive empty completions"
                )
        return completions

    async def _complete_text(
        self, text: str, build_body: Callable[[str], dict[str, Any]], start_time: float
    ) -> Completion:
        # The slot is kept during backoff, so that an overloaded server gets fewer requests.
        async with self._request_slots:
            while True:
                body = build_body(text)
                response = await self._client.send_with_retries(body, start_time)
                if isinstance(response, ChatResponse):
                    return self._read_completion(response, text)
                reason = classify_rejection(response.body)
                failure = FailedCompletion(reason=reason, detail=response.summary)
                if reason == FailureReason.REASONING_LIMIT:
                    return failure
                async with self._control_lock:
                    # Otherwise another request has already adapted the parameters.
                    is_current = build_body(text) == body
                    if is_current and await self._is_accepted(build_body, start_time):
                        return failure

    async def _is_accepted(
        self, build_body: Callable[[str], dict[str, Any]], start_time: float
    ) -> bool:
        """Repeat a rejected request with a harmless text, to test whether its text is the cause.

        Providers share no error codes, and their messages may quote the text. If this request is
        rejected too, drop the parameter that its error names, or raise RunError if it names none.
        """
        body = build_body(_CONTROL_TEXT)
        response = await self._client.send_with_retries(body, start_time)
        if not isinstance(response, RejectedRequest):
            return True
        if self._builder.drop_rejected_parameter(body, response.body):
            return False
        if response.status == 403:
            raise self._client.create_authorization_error(response.summary)
        raise RunError(
            f"{self._url} rejected the request: {response.summary}. endpoint.extra_body.NAME sets "
            "a parameter of the request, and null removes it"
        )

    def _read_completion(self, response: ChatResponse, text: str) -> Completion:
        if self._usage_recorder:
            self._usage_recorder.add_usage(text, response.usage)
        if response.model and self._check_model:
            self._check_model(self._client.summarize_message(str(response.model)))
        if response.is_filtered:
            message = response.filter_message or f"finish_reason={response.finish_reason}"
            detail = self._client.summarize_message(message)
            return FailedCompletion(reason=FailureReason.CONTENT_FILTER, detail=detail)
        completion = parse_completion(
            response.text, text, truncated=response.is_truncated, has_reasoned=response.has_reasoned
        )
        if response.has_reasoned or isinstance(completion, FailedCompletion):
            self._builder.disable_reasoning()
        return completion
