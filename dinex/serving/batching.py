"""Process several requests in one batch, and isolate the failure of each."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dinex.errors import InputError, RunError
from dinex.heartbeat import CancellationToken, OperationCancelledError
from dinex.inference.schema import InferenceOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewOptions:
    """Asks a generator's replica to check the explanations of (row, prediction) items."""

    can_retry: bool


BatchOptions = InferenceOptions | ReviewOptions
BatchFunction = Callable[[Sequence[Any], Any], Sequence[Any]]
RequestResult = Sequence[Any] | InputError | RunError


@dataclass(eq=False)
class PendingRequest:
    """One request's `items` in a batch. `is_active` turns false when its caller stops waiting."""

    items: Sequence[Any]
    options: BatchOptions
    is_active: bool = True


def process_batch(
    batch_function: BatchFunction, requests: Sequence[PendingRequest]
) -> list[RequestResult]:
    """Return a result or an error for each of `requests`, which are batched by equal options."""
    results: dict[PendingRequest, RequestResult] = {}
    for options in dict.fromkeys(request.options for request in requests):
        group = [request for request in requests if request.options == options]
        results.update(zip(group, _process_group(batch_function, group), strict=True))
    return [results[request] for request in requests]


def _process_group(
    batch_function: BatchFunction, requests: Sequence[PendingRequest]
) -> list[RequestResult]:
    """Run `requests` as one batch. If it fails, bisect it to isolate the failing request."""
    try:
        token = CancellationToken(lambda: not any(request.is_active for request in requests))
        items = [item for request in requests for item in request.items]
        with token.apply_to_process():
            results = iter(batch_function(items, requests[0].options))
        return [list(itertools.islice(results, len(request.items))) for request in requests]
    except OperationCancelledError:
        return [RunError("the request was cancelled")] * len(requests)
    except Exception as error:
        if len(requests) > 1:
            midpoint = len(requests) // 2
            return _process_group(batch_function, requests[:midpoint]) + _process_group(
                batch_function, requests[midpoint:]
            )
        if isinstance(error, InputError):
            return [error]
        log.exception("A request failed")
        return [RunError(f"the model failed with {type(error).__name__}; see its replica's log")]
