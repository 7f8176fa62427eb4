"""Build chat completion requests from the parameters that an endpoint accepts."""

import logging
import re
from typing import Any

from dinex.engines.base import TOP_P
from dinex.engines.endpoint_config import EndpointConfig

log = logging.getLogger(__name__)

# In the order in which they are dropped, if an error names several.
_OPTIONAL_PARAMETERS = ("seed", "top_p", "temperature")
_TOKEN_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
_TEMPLATE_PARAMETER = "chat_template_kwargs"


class RequestBuilder:
    """Builds request bodies for `model`. Parameters in `endpoint.extra_body` are never changed."""

    def __init__(self, model: str, endpoint: EndpointConfig) -> None:
        self._model, self._extra_body = model, endpoint.extra_body
        self._is_openai = endpoint.is_openai
        self._rejected_parameters: set[str] = set()
        self._is_reasoning_disabled = False

    def build_body(
        self,
        messages: list[dict[str, str]],
        max_new_tokens: int,
        temperature: float,
        seed: int | None,
    ) -> dict[str, Any]:
        """Return one request's JSON body. A `seed` of None selects greedy decoding."""
        parameters: dict[str, Any] = {"temperature": temperature}
        if seed is not None:
            parameters |= {"top_p": TOP_P, "seed": seed}
        if limit_name := self._get_token_limit_name():
            parameters[limit_name] = max_new_tokens
        if self._is_reasoning_disabled:
            parameters[_TEMPLATE_PARAMETER] = {"enable_thinking": False, "thinking": False}
        for name in self._rejected_parameters:
            parameters.pop(name, None)
        # Otherwise the project's logging setting decides. Several other providers reject `store`.
        if self._is_openai:
            parameters["store"] = False
        body = {"model": self._model, "messages": messages, **parameters, **self._extra_body}
        return {name: value for name, value in body.items() if value is not None}

    def disable_reasoning(self) -> None:
        """Disable reasoning in later requests, by the parameter of vLLM, SGLang and llama.cpp."""
        self._is_reasoning_disabled = not self._is_openai

    def drop_rejected_parameter(self, body: dict[str, Any], error_text: str) -> bool:
        """Stop sending the parameter of `body` that `error_text` names. Return whether it did."""
        droppable_names = [name for name in body if name not in self._extra_body]
        suspected_names = [
            name
            for name in (*_OPTIONAL_PARAMETERS, *_TOKEN_LIMIT_NAMES)
            if name in droppable_names and re.search(name.replace("_", "[_ ]?"), error_text, re.I)
        ]
        # This parameter is non-standard, so it is dropped first even if the error does not name it.
        if _TEMPLATE_PARAMETER in droppable_names:
            suspected_names.insert(0, _TEMPLATE_PARAMETER)
        if suspected_names:
            log.info(
                "The endpoint rejects the parameter %s, so requests now omit it", suspected_names[0]
            )
            self._rejected_parameters.add(suspected_names[0])
        return bool(suspected_names)

    def _get_token_limit_name(self) -> str | None:
        if any(self._extra_body.get(name) for name in _TOKEN_LIMIT_NAMES):
            return None
        # OpenAI has deprecated `max_tokens`, which every other server accepts.
        names = reversed(_TOKEN_LIMIT_NAMES) if self._is_openai else _TOKEN_LIMIT_NAMES
        excluded_names = self._rejected_parameters | self._extra_body.keys()
        return next((name for name in names if name not in excluded_names), None)
