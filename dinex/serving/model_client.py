"""The ingress's client for one served model: a bounded queue in front of its deployments."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from dinex.data.schema import Row
from dinex.errors import InputError
from dinex.inference.output_rows import create_output_row
from dinex.inference.review import needs_review
from dinex.inference.schema import (
    AnyPrediction,
    InferenceOptions,
    get_supplied_explanations,
)
from dinex.models.manifest import Manifest
from dinex.serving.batching import BatchOptions, ReviewOptions
from dinex.serving.config import RequestLimits
from dinex.serving.errors import ApiError


@dataclass
class ModelClient:
    """Sends rows to the deployments of the model `name`, and counts them in `queued_rows`."""

    name: str
    manifest: Manifest
    hash: str
    examples: Sequence[Mapping[str, Any]]
    handles: Mapping[str, Any]
    """The Serve handle of each deployment, by role."""
    limits: RequestLimits
    queued_rows: int = 0

    def require_capacity(self, row_count: int) -> None:
        """Raise a 503 if the queue has no capacity for `row_count` more rows."""
        if self.queued_rows + row_count > self.limits.queued_rows:
            raise ApiError(503, f"{self.name} has a full queue of {self.limits.queued_rows} rows")

    async def predict_rows(
        self, rows: Sequence[Row], options: InferenceOptions
    ) -> list[AnyPrediction]:
        """Return an output row for each of `rows`. A timeout or a failed replica raises a 503."""
        self.require_capacity(len(rows))
        self.queued_rows += len(rows)
        try:
            async with asyncio.timeout(self.limits.seconds):
                predictions = await self._run_deployments(rows, options) if rows else []
        except TimeoutError:
            raise ApiError(503, f"{self.name} timed out after {self.limits.seconds:g} s") from None
        except RayError, RayServeException:
            raise ApiError(503, f"a replica of {self.name} failed") from None
        finally:
            self.queued_rows -= len(rows)
        pairs = zip(rows, predictions, strict=True)
        return [
            create_output_row(row, prediction, self.manifest, self.hash, options)
            for row, prediction in pairs
        ]

    async def is_ready(self, timeout: float) -> bool:
        """Whether every deployment has a replica that responds within `timeout` seconds."""
        responses = [handle.is_ready.remote() for handle in self.handles.values()]
        try:
            async with asyncio.timeout(timeout):
                return all([await response for response in responses])
        except TimeoutError, RayError, RayServeException:
            for response in responses:
                response.cancel()
            return False

    def describe_model(self) -> dict[str, Any]:
        """Return this model's entry in /v1/models."""
        manifest, task = self.manifest, self.manifest.task
        return {
            "name": self.name,
            "model_hash": self.hash,
            "endpoint": f"/v1/{manifest.kind}",
            "fields": task.fields,
            "labels": task.labels or None,
            "explanations": manifest.predictor.explanations if manifest.predictor else "none",
            "examples": self.examples,
        }

    async def _run_deployments(
        self, rows: Sequence[Row], options: InferenceOptions
    ) -> list[AnyPrediction]:
        if self.manifest.layers:
            return await self._call_deployment("layers", rows, options)
        # No option changes what is generated, so all requests share the generator's batches.
        explanations = get_supplied_explanations(self.manifest, rows, options)
        can_retry = not explanations
        if not explanations:
            explanations = await self._call_deployment("generator", rows, InferenceOptions())
        predictions = await self._call_deployment(
            "predictor", list(zip(rows, explanations, strict=True)), options
        )
        if not self.manifest.check_attempts or not any(map(needs_review, predictions)):
            return predictions
        return await self._call_deployment(
            "generator", list(zip(rows, predictions, strict=True)), ReviewOptions(can_retry)
        )

    async def _call_deployment(
        self, role: str, items: Sequence[Any], options: BatchOptions
    ) -> list[Any]:
        result = await self.handles[role].remote(items, options)
        if isinstance(result, InputError):
            raise result
        if isinstance(result, Exception):
            raise ApiError(500, str(result))
        return list(result)
