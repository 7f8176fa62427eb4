"""The checks that precede all work, which a dry run makes too."""

from collections.abc import Sequence

from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.runtime.environment import get_submitted_address
from dinex.runtime.storage_checks import check_shared_storage
from dinex.storage.files import check_writable


def validate_stages(
    stages: Sequence[Stage], context: RunContext, output: str, *, dry_run: bool
) -> None:
    """Check the store and the `stages` that are not cached, and fetch their pretrained models.

    `output` is the directory that the command will write. A `dry_run` downloads no weights.
    """
    cluster, store_location = context.cluster, context.job.store
    check_writable("store", store_location)
    pending_stages = [stage for stage in stages if not stage.is_cached()]
    for stage in pending_stages:
        stage.validate_inputs()
    models = dict.fromkeys(
        model for stage in pending_stages for model in stage.list_pretrained_models()
    )
    # On a cluster only the workers need weights, and each node downloads its own.
    needs_weights = cluster.address is None and not dry_run
    for model in models:
        model.fetch_files(weights=model.is_local or needs_weights)
    is_submitted = get_submitted_address() is not None
    if cluster.address and (pending_stages or is_submitted):
        written_locations = {"store": store_location}
        # Otherwise the driver is on the user's own machine, where the output may stay.
        if is_submitted:
            written_locations["output"] = output
        directories = [model.name for model in models if model.is_local]
        for stage in pending_stages:
            directories += stage.list_local_directories()
        read_locations = {f"model {directory}": directory for directory in directories}
        check_shared_storage(cluster, written_locations, read_locations)
