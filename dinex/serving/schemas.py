"""The OpenAPI schemas. Request rows are validated by the same reader as files, not by these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Row(BaseModel):
    """A canonical row, with the text fields that /v1/models gives for the model."""

    model_config = ConfigDict(extra="allow")

    id: str | None = None
    text: str | None = None
    premise: str | None = None
    hypothesis: str | None = None
    question: str | None = None
    choices: list[str] | None = None
    explanation: str | list[str] | None = None


class _ModelQuery(BaseModel):
    # A misspelled option would otherwise be ignored, and the response would look valid.
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="Needed where several models serve this endpoint.")


class ExplainQuery(_ModelQuery):
    """The query parameters of /v1/explain."""

    show_input: bool = False
    without_explanation: bool = False
    use_explanation: bool = False


class InterpretQuery(_ModelQuery):
    """The query parameters of /v1/interpret."""

    attention: bool = False


class _PredictionResponse(BaseModel):
    id: str
    label: str | None
    probabilities: dict[str, float]
    input_truncated: bool
    input_unreadable: bool
    unreadable_reason: str | None
    model_hash: str


class Explained(_PredictionResponse):
    explanation: str | None
    explanations: list[str]
    truncated: bool
    explanations_truncated: list[bool]
    abstained: bool
    explanation_check: Literal["supports", "contradicts", "restates", "unrelated"] | None
    explanation_attempt: int | None
    explanation_supplied: bool
    predictor_input: list[str] | None = None
    probabilities_without_explanation: dict[str, float] | None = None


class Interpreted(_PredictionResponse):
    layer_weights: list[float]
    layer: int | None
    level: Literal["lower", "middle", "higher"] | None
    words: dict[str, list[str]] | None = None
    attention: dict[str, dict[str, list[list[list[float]]]]] | None = None


class ServedModel(BaseModel):
    name: str
    model_hash: str
    endpoint: str
    fields: list[str]
    labels: list[str] | None
    explanations: Literal["generated", "gold", "none"]
    examples: list[dict[str, str | list[str]]]


class Models(BaseModel):
    models: list[ServedModel]
    limits: dict[str, int | float]


class Problem(BaseModel):
    message: str
    field: str | None


class Refused(BaseModel):
    error: Problem


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries for the HTTP error `statuses`."""
    return {status: {"model": Refused} for status in statuses}


def create_route_options(response_model: Any) -> dict[str, Any]:
    """Return the options of a route that maps a row, or a list of rows, to `response_model`."""
    row_schema = Row.model_json_schema()
    body = {
        "application/json": {
            "schema": {"anyOf": [row_schema, {"type": "array", "items": row_schema}]}
        }
    }
    return {
        "response_model": response_model | list[response_model],
        "responses": describe_error_responses(401, 403, 404, 408, 413, 422, 503),
        "openapi_extra": {"requestBody": {"required": True, "content": body}, **AUTHENTICATED},
    }


AUTHENTICATED: dict[str, Any] = {"security": [{"key": []}, {}]}
SECURITY_SCHEMES = {"key": {"type": "http", "scheme": "bearer"}}
