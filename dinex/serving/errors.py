"""HTTP error responses, all with the same JSON schema."""

import json

from starlette.responses import Response

RETRY_SECONDS = 2
_MAX_MESSAGE_CHARACTERS = 600
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_SECONDS)}}


class ApiError(Exception):
    """An HTTP error `status`. `field` names the invalid field, parameter or header, if any."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field

    def to_response(self) -> Response:
        field = None if self.field is None else self.field[:_MAX_MESSAGE_CHARACTERS]
        error = {"error": {"message": str(self)[:_MAX_MESSAGE_CHARACTERS], "field": field}}
        # Escape to ASCII, since the message may quote lone surrogates, which UTF-8 cannot encode.
        body = json.dumps(error)
        return Response(body, self.status, _HEADERS_BY_STATUS.get(self.status), "application/json")
