"""Model configurations, and the division of an encoder's layers into three levels."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

FINETUNED_GENERATOR_MODEL = "google/flan-t5-base"
ENCODER_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"

LEVELS = ("lower", "middle", "higher")


def get_level(layer: int, depth: int) -> str:
    """Return the third of `depth` layers that contains the centre of the 1-based `layer`."""
    return LEVELS[int(len(LEVELS) * (layer - 0.5) / depth)]


PredictorKind = Literal["bp", "eap", "nile", "direct", "entailment"]
EntailmentPrecision = Literal["fp32", "int8"]
GeneratorMode = Literal["finetune", "prompt"]


@dataclass(frozen=True)
class GeneratorConfig:
    """An explanation generator's layout, prompt template and token limits.

    `layout` is "single" for one explanation per row, "shared" for one model that is prompted with
    each label, or "per-label" for one model per label. A `prompt` of None selects the default.
    """

    layout: Literal["single", "shared", "per-label"] = "single"
    prompt: str | None = None
    max_input_tokens: int = field(default=256, metadata={"ge": 16})
    max_new_tokens: int = field(default=96, metadata={"ge": 1})
    mode: GeneratorMode | None = "finetune"
    """`prompt` trains nothing, and shows a chat model demonstrations. Only a job can have None."""


@dataclass(frozen=True)
class FewShotPrompt:
    """A chat generator's `instruction`, and its `demonstrations` as (input, explanation) pairs."""

    instruction: str
    demonstrations: tuple[tuple[str, str], ...]
    common_phrases: tuple[str, ...] = ()
    """Phrases of the demonstrations that many rows' explanations share, so they are not private."""


@dataclass(frozen=True)
class PredictorConfig:
    """A predictor's architecture and inputs.

    `explanations` is the source of the explanations that it reads. `choices` selects one sequence
    for all choices or one per choice. `overlap_guard` is the number of random choices inserted into
    each explanation. `cross_attention` applies to EAP's fusion.
    """

    kind: PredictorKind | None = "eap"
    """Only a job can have None."""
    explanations: Literal["generated", "gold", "none"] = "generated"
    cross_attention: bool = True
    choices: Literal["joint", "separate"] = "joint"
    overlap_guard: int = field(default=2, metadata={"ge": 0})
    max_input_tokens: int = field(default=256, metadata={"ge": 16})
    precision: EntailmentPrecision | None = "fp32"
    """Of the kind `entailment`, on a CPU. Only a job can have None."""

    @property
    def has_baseline(self) -> bool:
        """Whether erasing the explanation gives exactly the predictor that reads none."""
        return self.kind == "entailment" and self.explanations != "none"

    @property
    def has_fusion(self) -> bool:
        return self.kind == "eap" and self.explanations != "none"


@dataclass(frozen=True)
class Calibration:
    """Logits are divided by `temperature`. The model abstains below `min_confidence`."""

    temperature: float = 1.0
    min_confidence: float = 0.0


@dataclass(frozen=True)
class LayerAttentionConfig:
    """A layer-attention model's layer mixing and input token limit."""

    mixing: Literal["attention", "last"] = "attention"
    """`last` is the ablation, in which the last layer has all the weight."""
    max_input_tokens: int = field(default=128, metadata={"ge": 16})


class WeightLayout(Enum):
    """How a model loaded for CPU inference stores its weights, by expected workload."""

    ANY = auto()
    FEW_ROWS = auto()
    """Weights stay memory-mapped, since a copy would cost more than it saves."""
    REQUESTS = auto()
    """All weights are reordered for oneDNN, since most forward passes have one row."""
