"""Small training runs, in one process or in several under torch.distributed.

As a script, this is one of two ranks. Rank 0 saves the results for all `MEMORY_CONFIGS`.
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch

from dinex.models.config import GeneratorConfig, PredictorConfig
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.storage.store import ArtifactStore
from dinex.training.checkpoints import CheckpointManager
from dinex.training.config import LoraConfig, PerturbationConfig, TrainingConfig
from dinex.training.context import MemoryConfig, WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_generator_task, create_predictor_task, create_scorer_task
from support.samples import NLI, NLI_ROWS

# Five rows in batches of four leave one rank without examples in each epoch's last step.
THREE_EPOCHS = TrainingConfig(epochs=3, batch_size=4, learning_rate=1e-3, precision="fp32")
TWENTY_STEPS = dataclasses.replace(THREE_EPOCHS, epochs=4, batch_size=1)
ONE_EPOCH = dataclasses.replace(THREE_EPOCHS, epochs=1, learning_rate=1e-4)
# The tiny model's family for each kind of training task.
MODEL_KINDS = {"generator": "t5", "lora": "llama", "predictor": "bert", "scorer": "bert"}
# A limit of one token puts each row in a separate micro-batch.
MEMORY_CONFIGS = {
    "ZeRO-2": MemoryConfig(zero=2),
    "ZeRO-3": MemoryConfig(zero=3),
    "ZeRO-2, accumulating and offloading": MemoryConfig(1, 2, offload_optimizer=True),
    "ZeRO-3, accumulating and checkpointing": MemoryConfig(1, 3, activation_checkpointing=True),
    "no DeepSpeed, checkpointing": MemoryConfig(activation_checkpointing=True),
}


class SimulatedKillError(Exception):
    pass


def create_task(kind, model_directory, validation=NLI_ROWS):
    torch.manual_seed(0)
    if kind in ("generator", "lora"):
        lora = LoraConfig(4) if kind == "lora" else None
        return create_generator_task(model_directory, NLI_ROWS, validation, GeneratorConfig(), lora)
    if kind == "scorer":
        scored_texts = [(row.explanation, index % 2.0) for index, row in enumerate(NLI_ROWS)]
        return create_scorer_task(model_directory, scored_texts, scored_texts, freeze_encoder=True)
    train_items, validation_items = (
        [(row, [row.explanation]) for row in rows] for rows in (NLI_ROWS, validation)
    )
    return create_predictor_task(
        model_directory, train_items, validation_items, NLI, PredictorConfig(), PerturbationConfig()
    )


def run_training(
    kind,
    model_directory,
    config,
    worker,
    *,
    export_directory=None,
    store=None,
    kill_after_step=None,
):
    """Return the trainer state as a dict, or None if the run reaches `kill_after_step`.

    With `store`, the run resumes from the latest checkpoint, and saves one every second step.
    """

    def kill_at_step(progress):
        if progress.step - 1 == kill_after_step:
            raise SimulatedKillError

    training_task = create_task(kind, Path(model_directory))
    worker = dataclasses.replace(worker, report_progress=kill_at_step)
    checkpoints = None
    if store:
        checkpoints = CheckpointManager(
            ArtifactStore.from_location(str(store)).get_artifact("run"), worker, 2
        )
    try:
        state = train_model(training_task, config, 0, worker, checkpoints)
    except SimulatedKillError:
        return None
    if export_directory and worker.rank == 0:
        export_directory.mkdir()
        training_task.model.save_weights(export_directory)
        Tokenizer(Path(model_directory)).save_files(export_directory)
    return dataclasses.asdict(state)


def main(rank, output_directory, model_directories):
    torch.set_num_threads(1)
    address = (output_directory / "rendezvous").as_uri()
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    results = {}

    def run_and_record(name, kind, family, config, memory, **options):
        worker = WorkerContext(rank, 2, memory=memory)
        results[name] = run_training(
            kind,
            model_directories[family],
            config,
            worker,
            export_directory=output_directory / name,
            **options,
        )

    for name, memory in MEMORY_CONFIGS.items():
        for kind, family in MODEL_KINDS.items():
            run_and_record(f"{kind} {name}", kind, family, THREE_EPOCHS, memory)
    lora_arguments = ("lora", "llama", THREE_EPOCHS, MemoryConfig(zero=3))
    lora_store = output_directory / "lora store"
    run_and_record("killed", *lora_arguments, store=lora_store, kill_after_step=4)
    run_and_record("resumed lora", *lora_arguments, store=lora_store)
    run_and_record("flan", "generator", "flan", ONE_EPOCH, MemoryConfig(zero=3))
    for zero_stage in (2, 3):
        memory, store = MemoryConfig(zero=zero_stage), output_directory / f"store {zero_stage}"
        bf16_config = dataclasses.replace(THREE_EPOCHS, precision="bf16")
        run_and_record(f"bf16 {zero_stage}", "predictor", "bert", bf16_config, memory)
        arguments = ("predictor", "bert with dropout", TWENTY_STEPS, memory)
        run_and_record(f"uninterrupted {zero_stage}", *arguments)
        run_and_record("killed", *arguments, store=store, kill_after_step=10)
        run_and_record(f"resumed {zero_stage}", *arguments, store=store)
    run_and_record(
        "killed",
        "predictor",
        "bert",
        TWENTY_STEPS,
        memory,
        store=output_directory / "interrupted store",
        kill_after_step=10,
    )
    if rank == 0:
        (output_directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
