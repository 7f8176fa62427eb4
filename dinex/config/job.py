"""The schema of a job file. Each section extends the config of the stages that it controls."""

import dataclasses
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from dinex.annotation.config import TeacherConfig
from dinex.augmentation.baselines.cr import CrConfig
from dinex.augmentation.baselines.rep import RepConfig
from dinex.augmentation.rewriter import RewriteConfig
from dinex.augmentation.sss import SssConfig
from dinex.augmentation.svg.config import SvgConfig
from dinex.data.sources.registry import SPLITS
from dinex.data.splits import DataConfig
from dinex.engines.config import LanguageModelEngineConfig
from dinex.engines.endpoint_config import EndpointConfig
from dinex.errors import InputError
from dinex.models.config import (
    ENTAILMENT_MODEL,
    EntailmentPrecision,
    GeneratorConfig,
    GeneratorMode,
    LayerAttentionConfig,
    PredictorConfig,
    PredictorKind,
)
from dinex.runtime.resources import ResourcesConfig
from dinex.storage.filesystem import has_secret
from dinex.training.config import LoraConfig, PerturbationConfig, TrainingConfig

_DATA_FILE_KEYS = (
    "data.train",
    "data.validation",
    "data.test",
    "layers.hard",
    *(f"data.explanations.{split}" for split in SPLITS),
)
_AUGMENT_MODEL_SECTIONS = ("augment.sss", "augment.svg", "augment.svg.meaning", "augment.cr")
_MODEL_SECTIONS = ("teacher", "generator", "predictor", "check", "layers", *_AUGMENT_MODEL_SECTIONS)


@dataclass(frozen=True)
class SssSectionConfig(SssConfig):
    """The `augment.sss` section, which adds the scorer's training hyperparameters."""

    training: TrainingConfig = TrainingConfig(
        epochs=2, batch_size=32, learning_rate=2e-5, new_layers_learning_rate=1e-2
    )


@dataclass(frozen=True)
class AugmentSectionConfig:
    """The `augment` section: the `methods` to apply, and a subsection for each method."""

    methods: tuple[Literal["sss", "svg", "eda", "rep", "cr"], ...] = ()
    sss: SssSectionConfig = SssSectionConfig()
    svg: SvgConfig = SvgConfig()
    eda: RewriteConfig = RewriteConfig()
    rep: RepConfig = RepConfig()
    cr: CrConfig = CrConfig()


@dataclass(frozen=True)
class GeneratorSectionConfig(GeneratorConfig):
    """The `generator` section: the explanation generator, its training and its engine.

    `pipeline/stages/defaults.py` resolves the keys that are None, here and in `predictor`.
    """

    mode: GeneratorMode | None = None
    model: str | None = None
    share: float = field(default=0.2, metadata={"gt": 0, "le": 1})
    """The fraction of training rows that train the generators. At 1 the predictor gets all too."""
    training: TrainingConfig = TrainingConfig(epochs=1)
    lora: LoraConfig = LoraConfig()
    engine: LanguageModelEngineConfig = LanguageModelEngineConfig()
    endpoint: EndpointConfig = EndpointConfig()
    demonstrations: int = field(default=8, metadata={"ge": 1, "le": 64})
    instruction: str | None = field(default=None, metadata={"min_length": 1})
    """By default, it is written from the task's labels."""


@dataclass(frozen=True)
class PredictorSectionConfig(PredictorConfig):
    """The `predictor` section: the label predictor and its training."""

    kind: PredictorKind | None = None
    precision: EntailmentPrecision | None = None
    model: str | None = None
    perturbation: PerturbationConfig = PerturbationConfig(probability=0.0)
    training: TrainingConfig = TrainingConfig(learning_rate=None)
    shuffle_explanations: bool = False
    """Give each training row another row's explanation, as in the paper's Table 4."""
    balance_labels: bool = True
    """Oversample rare labels, if there are any, and select the best epoch by macro-F1."""
    calibrate: bool = True
    """Fit a fine-tuned predictor's temperature on the validation rows."""
    target_accuracy: float | None = field(default=None, metadata={"gt": 0, "lt": 1})
    """Abstain below the confidence that reaches this accuracy on the validation rows."""
    baseline: bool = True
    """Also fine-tune this predictor without explanations, and report its accuracy."""


@dataclass(frozen=True)
class CheckSectionConfig:
    """The `check` section: how generated explanations are checked against the predicted label."""

    model: str | None = ENTAILMENT_MODEL
    """The checker of a fine-tuned predictor, or None for no check. `entailment` is its own."""
    attempts: int = field(default=3, metadata={"ge": 1, "le": 8})
    """The maximum number of explanations for one row, including the first."""


@dataclass(frozen=True)
class LayersSectionConfig(LayerAttentionConfig):
    """The `layers` section: the layer-attention model, its training and its linear probes."""

    model: str = "FacebookAI/roberta-base"
    depth_cost: float | None = field(default=0.0, metadata={"ge": 0})
    """At 0 the mixture loss trains only the keys. None is the paper's loss, which trains all."""
    probe_rows: int = field(default=2000, metadata={"ge": 1, "le": 50_000})
    hard: str | None = None
    """A file with the hard subset of the test rows. The remaining rows form the easy subset."""
    training: TrainingConfig = TrainingConfig(epochs=1, batch_size=32, learning_rate=None)
    balance_labels: bool = True
    """Oversample rare labels, if there are any, and select the best epoch by macro-F1."""


@dataclass(frozen=True)
class TrackingConfig:
    """The `tracking` section. Each tracker reads its address and key from its own variables."""

    report_to: tuple[Literal["mlflow", "wandb"], ...] = ()
    project: str = field(default="dinex", metadata={"min_length": 1})
    """MLflow's experiment, or Weights & Biases' project."""
    run_name: str | None = None
    """By default, the name of the output."""


@dataclass(frozen=True)
class JobConfig:
    """A resolved job. `output` receives its results, and `store` caches its stages."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    kind: Literal["explain", "augment", "annotate", "layers"] = "explain"
    output: str = field(default="", metadata={"min_length": 1})
    store: str = field(default="runs/store", metadata={"min_length": 1})
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    start_from: str | None = field(default=None, metadata={"min_length": 1})
    """An earlier run's model directory, whose generator and predictor this job fine-tunes."""
    teacher: TeacherConfig = TeacherConfig()
    augment: AugmentSectionConfig = AugmentSectionConfig()
    generator: GeneratorSectionConfig = GeneratorSectionConfig()
    predictor: PredictorSectionConfig = PredictorSectionConfig()
    check: CheckSectionConfig = CheckSectionConfig()
    layers: LayersSectionConfig = LayersSectionConfig()
    resources: ResourcesConfig = ResourcesConfig()
    tracking: TrackingConfig = TrackingConfig()

    def __post_init__(self) -> None:
        locations = (
            self.output,
            self.store,
            self.start_from,
            self.data.root,
            *self.get_data_files().values(),
        )
        # The job is saved, printed and uploaded to clusters, so it must contain no credential.
        if any(
            has_secret(location) for location in (*locations, *self.augment.sss.files) if location
        ):
            raise InputError(
                "a location must contain no password; give each node its credentials, as in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        for key in ("generator.training.learning_rate", "augment.sss.training.learning_rate"):
            if attrgetter(key)(self) is None:
                raise InputError(f"{key} must be a number, not null")
        if self.teacher.is_enabled and self.kind not in ("explain", "annotate"):
            raise InputError(f"a job of the kind {self.kind!r} has no teacher; use dinex annotate")
        if self.start_from and self.kind != "explain":
            raise InputError(f"start_from is for the kind 'explain', not {self.kind!r}")
        kind, explanation_source = self.predictor.kind, self.predictor.explanations
        if kind == "direct" and explanation_source != "none":
            raise InputError("predictor.kind=direct needs predictor.explanations=none")
        if kind == "nile" and (
            explanation_source != "generated" or self.generator.layout == "single"
        ):
            raise InputError(
                "predictor.kind=nile reads a generated explanation for each label; set "
                "generator.layout to shared or per-label"
            )

    def get_data_files(self) -> dict[str, str | None]:
        """Map each dotted key that can name a data file to its value."""
        return {key: attrgetter(key)(self) for key in _DATA_FILE_KEYS}

    def get_model_names(self) -> dict[str, str | None]:
        """Map each dotted key that can name a model to its value."""
        return {f"{name}.model": attrgetter(f"{name}.model")(self) for name in _MODEL_SECTIONS}


def extract_model_config[ModelConfig: (GeneratorConfig, LayerAttentionConfig, PredictorConfig)](
    config_class: type[ModelConfig], section: ModelConfig
) -> ModelConfig:
    """Return the fields of `section` that `config_class` declares: those saved with the model."""
    names = [config_field.name for config_field in dataclasses.fields(config_class)]
    return config_class(**{name: getattr(section, name) for name in names})
