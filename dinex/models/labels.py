"""Find a pretrained classifier's label by its name."""

from typing import Any

from dinex.errors import InputError


def find_entailment_label(config: Any, model_name: str) -> int:
    """Return the entailment label's index in `config`. `model_name` appears in the error message.

    The label is looked up by name, since models order their labels differently.
    """
    labels: dict[int, str] = config.id2label
    matches = [index for index, label in labels.items() if label.casefold().startswith("entail")]
    if len(matches) != 1:
        raise InputError(
            f"{model_name} cannot check meaning: none of its labels {list(labels.values())[:5]} "
            "is named entailment"
        )
    return matches[0]
