"""The HTTP routes."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from dinex.errors import InputError
from dinex.inference.schema import InferenceOptions
from dinex.models.manifest import ModelKind
from dinex.models.model_directory import require_kind
from dinex.serving.authentication import AuthenticationMiddleware
from dinex.serving.config import SPARE_REQUESTS, RequestLimits
from dinex.serving.errors import ApiError
from dinex.serving.metrics import CLIENT_CLOSED_STATUS, Metrics, MetricsMiddleware
from dinex.serving.model_client import ModelClient
from dinex.serving.readiness import ReadinessProbe
from dinex.serving.request_parsing import parse_request_rows, read_json
from dinex.serving.schemas import (
    AUTHENTICATED,
    SECURITY_SCHEMES,
    Explained,
    ExplainQuery,
    Interpreted,
    InterpretQuery,
    Models,
    create_route_options,
    describe_error_responses,
)

_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
    "/examples.json": ("examples.json", "application/json"),
}
_STATIC_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Api:
    """The request handlers for `models`. Route docstrings are published in /openapi.json."""

    def __init__(self, models: Mapping[str, ModelClient], limits: RequestLimits) -> None:
        self._models, self._limits, self._metrics = models, limits, Metrics(models)
        self._is_draining, self._in_flight_count = False, 0
        self._max_in_flight = limits.queued_rows * len(models) + SPARE_REQUESTS
        self.readiness = ReadinessProbe(models.values())

    def create_app(self, key: str | None, *, loopback: bool) -> FastAPI:
        """Build the ASGI app. See `AuthenticationMiddleware` for `key` and `loopback`."""
        # FastAPI's own documentation pages load scripts from other hosts.
        app = FastAPI(title="DINEX", version="1", docs_url=None, redoc_url=None)
        app.router.redirect_slashes = False
        app.post("/v1/explain", **create_route_options(Explained))(self.explain)
        app.post("/v1/interpret", **create_route_options(Interpreted))(self.interpret)
        authenticated_options: dict[str, Any] = {
            "responses": describe_error_responses(401, 403),
            "openapi_extra": AUTHENTICATED,
        }
        app.get("/v1/models", name="models", response_model=Models, **authenticated_options)(
            self.list_models
        )
        app.get("/metrics", name="metrics", response_class=Response, **authenticated_options)(
            self.get_metrics
        )
        app.get("/healthz", name="health", responses=describe_error_responses(403, 503))(
            self.check_health
        )
        app.openapi()["components"]["securitySchemes"] = SECURITY_SCHEMES
        for path, (file_name, media_type) in _STATIC_FILES.items():
            app.get(path, include_in_schema=False)(_create_static_handler(file_name, media_type))
        for error_class in (ApiError, InputError, RequestValidationError, HTTPException):
            app.add_exception_handler(error_class, _create_error_response)
        app.add_middleware(AuthenticationMiddleware, key=key, loopback=loopback)
        app.add_middleware(
            MetricsMiddleware, metrics=self._metrics, paths=set(app.openapi()["paths"])
        )
        return app

    async def explain(self, request: Request, query: Annotated[ExplainQuery, Query()]) -> Response:
        """Answer and explain a row, or each of a list."""
        options = InferenceOptions(
            query.show_input, query.without_explanation, query.use_explanation
        )
        return await self._handle_prediction(
            request, self._select_model(query.model, "explain"), options
        )

    async def interpret(
        self, request: Request, query: Annotated[InterpretQuery, Query()]
    ) -> Response:
        """Label a row, or each of a list, and give the weight of each layer in that answer."""
        options = InferenceOptions(attention=query.attention)
        return await self._handle_prediction(
            request, self._select_model(query.model, "interpret"), options
        )

    async def list_models(self) -> dict[str, object]:
        """What is served, and the limits on a request."""
        descriptions = [client.describe_model() for client in self._models.values()]
        return {"models": descriptions, "limits": self._limits.model_dump()}

    async def get_metrics(self) -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def check_health(self) -> dict[str, bool]:
        """200 only while every network of every model has a loaded replica."""
        if self._is_draining or not await self.readiness.is_ready():
            raise ApiError(503, "the server is not ready")
        return {"ready": True}

    async def drain_requests(self) -> None:
        """Reject new requests, and return when those in flight have completed."""
        self._is_draining = True
        while self._in_flight_count:
            await asyncio.sleep(0.05)

    def _select_model(self, name: str | None, kind: ModelKind) -> ModelClient:
        matching_names = [
            name for name, client in self._models.items() if client.manifest.kind == kind
        ]
        if name is None and len(matching_names) > 1:
            raise ApiError(422, f"add ?model=NAME, with one of {matching_names}", "model")
        if name is None and matching_names:
            name = matching_names[0]
        client = self._models.get(name or "")
        if client is None:
            raise ApiError(404, f"the models that serve /v1/{kind} are {matching_names}", "model")
        require_kind(client.manifest, kind)
        return client

    async def _handle_prediction(
        self, request: Request, client: ModelClient, options: InferenceOptions
    ) -> Response:
        if self._is_draining:
            raise ApiError(503, "the server is shutting down")
        # Check before the body is read, so that an overload costs no parsing and no memory.
        client.require_capacity(1)
        if self._in_flight_count >= self._max_in_flight:
            raise ApiError(503, f"the server has {self._max_in_flight} requests in flight")
        self._in_flight_count += 1
        try:
            content = await read_json(request, self._limits)
            rows = parse_request_rows(content, client.manifest, self._limits)
            predictions = await _cancel_on_disconnect(request, client.predict_rows(rows, options))
        finally:
            self._in_flight_count -= 1
        self._metrics.row_counter.labels(client.name).inc(len(predictions))
        return JSONResponse(predictions if isinstance(content, list) else predictions[0])


async def _cancel_on_disconnect[Result](
    request: Request, coroutine: Coroutine[object, None, Result]
) -> Result:
    """Await `work` while the client is connected. The body must have been read."""
    result_task = asyncio.create_task(coroutine)
    # After the body, the only ASGI message is `http.disconnect`.
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect_task.cancel()
        was_pending = result_task.cancel()
    if was_pending:
        raise ApiError(CLIENT_CLOSED_STATUS, "the client closed the connection")
    return result_task.result()


def _create_static_handler(file_name: str, media_type: str) -> Callable[[], Response]:
    content = (Path(__file__).parent / "page" / file_name).read_bytes()
    return lambda: Response(content, headers=_STATIC_HEADERS, media_type=media_type)


async def _create_error_response(_request: Request, error: Exception) -> Response:
    match error:
        case InputError():
            return ApiError(422, str(error), error.field or "body").to_response()
        case RequestValidationError():
            details = error.errors()[0]
            field = details["loc"][-1]
            if details["type"] == "extra_forbidden":
                message = f"unknown query parameter {field!r}; /openapi.json lists the valid ones"
            else:
                message = f"{field}: {details['msg']}"
            return ApiError(422, message, field).to_response()
        case HTTPException():
            response = ApiError(error.status_code, error.detail).to_response()
            response.headers.update(error.headers or {})
            return response
    assert isinstance(error, ApiError)
    return error.to_response()
