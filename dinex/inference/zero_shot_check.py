"""The explanation check for rows that have no gold explanations to fit its heads on."""

from collections.abc import Sequence
from pathlib import Path

from scipy.special import softmax
from transformers import AutoConfig

from dinex.data.schema import Row, Task
from dinex.inference.entailment_model import PairEncoder
from dinex.inference.review import check_restatements
from dinex.inference.schema import ExplanationCheck
from dinex.models.config import PredictorConfig
from dinex.models.labels import find_entailment_label
from dinex.models.preprocessing.statements import create_pairs

_MIN_ENTAILMENT_PROBABILITY = 0.5


class ZeroShotChecker:
    """Checks the explanations of a choice task with the NLI model in `model_directory`."""

    def __init__(
        self, model_directory: Path, name: str, task: Task, config: PredictorConfig, device: str
    ) -> None:
        self._encoder, self._task = PairEncoder(model_directory, config, device), task
        pretrained_config = AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
        self._entailment_index = find_entailment_label(pretrained_config, name)
        self._label_count = pretrained_config.num_labels

    def check_explanations(
        self, items: Sequence[tuple[Row, str, str]], is_retry: bool
    ) -> list[ExplanationCheck]:
        """An explanation contradicts its label if it entails another choice, and more strongly."""
        checks = check_restatements(items, is_retry)
        indices = [index for index, check in enumerate(checks) if check == "supports"]
        groups = [create_pairs(self._task, items[index][0], items[index][2]) for index in indices]
        for index, (_, features) in zip(indices, self._encoder.encode_groups(groups), strict=True):
            row, label, _ = items[index]
            probabilities = softmax(features[:, : self._label_count], 1)[:, self._entailment_index]
            is_other_choice = self._task.get_candidates(row)[probabilities.argmax()] != label
            if is_other_choice and probabilities.max() > _MIN_ENTAILMENT_PROBABILITY:
                checks[index] = "contradicts"
        return checks
