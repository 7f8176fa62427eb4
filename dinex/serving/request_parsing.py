"""Parse a request body into rows, and enforce the request limits."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from starlette.requests import ClientDisconnect, Request

from dinex.data.schema import Row
from dinex.inference.readability import find_empty_field
from dinex.inference.schema import InferenceOptions, parse_rows
from dinex.models.manifest import Manifest
from dinex.serving.config import RequestLimits
from dinex.serving.errors import ApiError

_UPLOAD_TIMEOUT_SECONDS = 30
_OPTION_NAMES = tuple(option.name for option in dataclasses.fields(InferenceOptions))


async def read_json(request: Request, limits: RequestLimits) -> Any:
    """Parse the body of `request`. Raise 413 if too large, 408 on timeout, and 422 if invalid."""
    size_error = ApiError(413, f"the body is over {limits.body_bytes:,} bytes", "body")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.body_bytes:
                    raise size_error
    except TimeoutError, ClientDisconnect:
        raise ApiError(
            408, f"the body did not arrive in {_UPLOAD_TIMEOUT_SECONDS} s", "body"
        ) from None
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(422, f"the body is not valid JSON: {error}", "body") from None


def parse_request_rows(content: Any, manifest: Manifest, limits: RequestLimits) -> list[Row]:
    """Validate `content`, one JSON record or a list, against `manifest` and `limits`."""
    records = content if isinstance(content, list) else [content]
    if len(records) > limits.rows:
        raise ApiError(413, f"{len(records):,} rows are over the limit of {limits.rows}", "body")
    rows = parse_rows(manifest, records)
    for row_number, (row, record) in enumerate(zip(rows, records, strict=True), 1):
        if empty_field := find_empty_field(row):
            raise ApiError(422, f"row {row_number}: {empty_field!r} is null or blank", empty_field)
        for option in _OPTION_NAMES:
            if isinstance(record.get(option), bool):
                message = f"row {row_number}: {option!r} is a query parameter, as in ?{option}=true"
                raise ApiError(422, message, option)
        if len(row.choices) > limits.choices:
            raise ApiError(422, f"row {row_number} has over {limits.choices} choices", "choices")
        for field, text in _iter_text_fields(row):
            if len(text) > limits.text_characters:
                limit = f"{limits.text_characters:,} characters"
                raise ApiError(
                    422, f"row {row_number}: {field!r} is over the limit of {limit}", field
                )
    return rows


def _iter_text_fields(row: Row) -> Iterator[tuple[str, str]]:
    yield from {"id": row.id, **row.fields}.items()
    yield from (("choices", text) for text in row.choices)
    yield from (("explanation", text) for text in row.explanations)
