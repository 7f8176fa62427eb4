"""SVG's configuration and prompts."""

from dataclasses import dataclass, field
from typing import Literal

from dinex.augmentation.rewriter import RewriteConfig
from dinex.engines.base import Instruction
from dinex.engines.config import CPU_MODEL, LanguageModelConfig
from dinex.models.config import ENTAILMENT_MODEL

Method = Literal["paraphrase", "back-translation"]

_ENGLISH_FRENCH = (
    (
        "A person cannot sleep and run at once.",
        "Une personne ne peut pas dormir et courir à la fois.",
    ),
    ("Ice melts above 0 degrees.", "La glace fond au-dessus de 0 degré."),
)


@dataclass(frozen=True)
class PromptsConfig:
    """The instructions for paraphrasing and for the two steps of back-translation."""

    paraphrase: Instruction = Instruction(
        "Rewrite this sentence in different words, keeping its meaning",
        (
            ("A person cannot sleep and run at once.", "Nobody can run while they are asleep."),
            (
                "Anna Weber opened the Lisbon branch in 2014.",
                "In 2014, the branch in Lisbon was opened by Anna Weber.",
            ),
            ("Ice melts above 0 degrees.", "Once it is over 0 degrees, ice turns to water."),
            ("Not every man in a suit is a lawyer.", "A man may wear a suit and be no lawyer."),
            ("The Atlas 3 printer holds 250 sheets.", "250 sheets fit in the Atlas 3 printer."),
        ),
    )
    to_french: Instruction = Instruction("Translate English to French", _ENGLISH_FRENCH)
    to_english: Instruction = Instruction(
        "Translate French to English",
        tuple((french, english) for english, french in _ENGLISH_FRENCH),
    )

    def get_instructions(self, method: Method) -> tuple[Instruction, ...]:
        """Return the instructions that `method` applies to a text, in order."""
        return (self.paraphrase,) if method == "paraphrase" else (self.to_french, self.to_english)


@dataclass(frozen=True)
class MeaningConfig:
    """The meaning check, in which the NLI `model` tests entailment in both directions."""

    check: bool = True
    model: str = ENTAILMENT_MODEL
    threshold: float = field(default=0.99, metadata={"gt": 0, "lt": 1})
    """The probability of entailment that each direction must reach."""


@dataclass(frozen=True)
class SvgConfig(LanguageModelConfig, RewriteConfig):
    """SVG's configuration. `methods` defaults by model: see `get_methods`."""

    methods: tuple[Method, ...] | None = field(default=None, metadata={"min_length": 1})
    prompts: PromptsConfig = PromptsConfig()
    meaning: MeaningConfig = MeaningConfig()
    share: float | None = field(default=None, metadata={"gt": 0, "le": 1})
    """The maximum fraction of the rows that are rewritten. By default all are, until the cap."""
    temperature: float = field(default=0.8, metadata={"gt": 0, "le": 2})
    """The sampling temperature. The first attempt of each method on a text is greedy."""
    max_new_tokens: int = field(default=96, metadata={"ge": 1})

    def compute_max_tried_rows(self, row_count: int) -> int:
        """Return how many of `row_count` explained rows may be rewritten to reach the cap."""
        return int((self.share or 1) * row_count)

    def get_methods(self) -> tuple[Method, ...]:
        """Return `methods`, or the default for `model`, which must be resolved."""
        if self.methods:
            return self.methods
        # This model's French is too weak for back-translation to justify its cost.
        if self.model == CPU_MODEL:
            return ("paraphrase",)
        return ("paraphrase", "back-translation")
