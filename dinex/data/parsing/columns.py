"""Assign a record's columns to roles: the text fields, id, label, choices and explanation."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dinex.data.schema import Task
from dinex.errors import InputError

# These patterns match the result of `normalize_column_name`.
_TEXT_FIELDS = {
    "premise": "premise|sentence1",
    "hypothesis": "hypothesis|sentence2",
    "sent0": "sent0",
    "sent1": "sent1",
    "text": "text",
    "question": "question|questionstem|qtext|askfor",
}
_ROLES = {
    "id": "id|pairid|qno",
    "label": "label|goldlabel|answerkey|answer|qans",
    "choices": r"(question)?choices(text)?|options|(qop|choice|option)(\d+|[a-z])",
    "explanation": r"explanations?|explanation\d+|taskb|fact1",
}
_PATTERNS = {role: re.compile(pattern) for role, pattern in (_TEXT_FIELDS | _ROLES).items()}
# Fallback names, for a role that matches none of the patterns above.
_FALLBACK_PATTERNS = {
    "text": re.compile("sentence|message|claim|statement|review|ticket|tweet|document"),
    "label": re.compile("class|category|target|verdict|correct(answer|option|choice)?"),
    "choices": re.compile(
        r"[a-h]|(answer|ending|options|choices|op|hypothesis|hyp|alternative)(\d+|[a-h])"
    ),
    "explanation": re.compile("reason(ing)?|rationale|justification"),
}
_ANSWER_NAME = re.compile("answer(key)?|correct(answer|option|choice)?")
_MULTI_COLUMN_ROLES = ("choices", "explanation")
_COMPANION_FIELDS = {
    "premise": "hypothesis",
    "hypothesis": "premise",
    "sent0": "sent1",
    "sent1": "sent0",
}
_TEXT_COLUMN_HINT = ". If there is none, map each text column in that way"
_CHOICES_HINT = ", or name the alternatives of a choice task with --column choices=A,B,C"


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without whitespace or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def has_other_name(role: str, name: str) -> bool:
    """Return whether the column `name` is one of the fallback names of `role`."""
    return bool(_FALLBACK_PATTERNS[role].fullmatch(normalize_column_name(name)))


@functools.lru_cache(maxsize=256)
def rename_conflicting_columns(
    unmapped_names: tuple[str, ...], used_names: tuple[str, ...]
) -> list[str]:
    """Prefix `source_` to each input column whose name is reserved, so that both are kept."""
    reserved_names = set(map(normalize_column_name, used_names))
    names: list[str] = []
    for name in unmapped_names:
        if normalize_column_name(name) in reserved_names:
            while (
                normalize_column_name(name) in reserved_names
                or name in unmapped_names
                or name in names
            ):
                name = f"source_{name}"
        names.append(name)
    return names


@dataclass(frozen=True)
class ColumnLayout:
    """The column names of each role, for one set of record keys."""

    fields: dict[str, str]
    id: str | None
    label: str | None
    choices: tuple[str, ...]
    explanation: tuple[str, ...]

    def get_column_roles(self) -> dict[str, tuple[str, ...]]:
        """Return the column names by role, for each role that has a column."""
        single_columns = {"id": self.id, **self.fields, "label": self.label}
        multiple_columns = {"choices": self.choices, "explanation": self.explanation}
        columns_by_role: dict[str, tuple[str, ...]] = {
            role: (name,) for role, name in single_columns.items() if name
        }
        return columns_by_role | {role: names for role, names in multiple_columns.items() if names}


@dataclass(frozen=True)
class ColumnMapping:
    """The user's column overrides and the constraints that determine a `ColumnLayout`."""

    mapping: Mapping[str, str] = field(default_factory=dict)
    """The column name by role, as the user specified it."""
    task: Task | None = None
    """The task that the rows must match, if a training set or a model has determined it."""
    saved: Mapping[str, str] = field(default_factory=dict)
    """A mapping that applies only where its column is present."""
    needs_context: bool = True
    """False for augmentation, which accepts a file that has only explanations."""
    mappable: bool = True
    """False for HTTP requests and Python calls, whose errors cannot suggest `--column`."""

    def is_known_column(self, name: str) -> bool:
        """Return whether `name` is mapped, is a field of the task, or matches a role's pattern."""
        configured_names = [*self._get_mapped_names(), *self._get_task_fields()]
        patterns = (*_PATTERNS.values(), *_FALLBACK_PATTERNS.values())
        normalized = normalize_column_name(name)
        if len(normalized) > 1 and any(pattern.fullmatch(normalized) for pattern in patterns):
            return True
        return normalized in map(normalize_column_name, configured_names)

    def get_nested_paths(self) -> list[str]:
        """Return the mapped column names that are dotted paths into nested values."""
        return [name for name in self._get_mapped_names() if "." in name]

    def resolve_layout(
        self, names: Sequence[str], fallback_columns: Mapping[str, Sequence[str]]
    ) -> ColumnLayout:
        """Assign the columns `names` to roles.

        `fallback_columns` lists normalized names to try for a role without a column.
        """
        roles = {role: self._find_columns(role, names) for role in _ROLES}
        custom_fields = [name for name in self.mapping if name not in _ROLES]
        field_names = self._get_task_fields() or [*_TEXT_FIELDS, *custom_fields]
        field_columns = {
            field_name: self._find_columns(field_name, names) for field_name in field_names
        }
        fields = {
            field_name: columns[0] for field_name, columns in field_columns.items() if columns
        }
        if self.task and not self.task.has_choices:
            roles["choices"] = ()
        elif not self.task and not roles["choices"]:
            roles["choices"] = self._find_alternatives(fields, names)
        for role in self._get_required_roles(fields, has_choices=bool(roles["choices"])):
            if not (role in fields or roles.get(role)):
                hint = _TEXT_COLUMN_HINT if fields and not self.task else ""
                if hint and role == "hypothesis":
                    hint += _CHOICES_HINT
                columns = self.require_column(role, names, hint)
                if role in roles:
                    roles[role] = columns
                else:
                    fields[role] = columns[0]
        # Only training files use fallback names: elsewhere such a column can contain anything.
        if not self.task:
            inferred_roles = ("label", "explanation") if self.needs_context else ("explanation",)
            for role in inferred_roles:
                fallback_matches = self._find_fallback_columns(role, names)
                if not roles[role] and len(fallback_matches) == 1:
                    roles[role] = fallback_matches
        for role, candidates in fallback_columns.items():
            if not roles[role] and role not in self.mapping:
                matches = tuple(
                    name
                    for name in self._get_unmapped_names(names)
                    if normalize_column_name(name) in candidates
                )
                roles[role] = matches if len(matches) == 1 else ()
        return ColumnLayout(
            {field_name: fields[field_name] for field_name in field_names if field_name in fields},
            next(iter(roles["id"]), None),
            next(iter(roles["label"]), None),
            roles["choices"],
            roles["explanation"],
        )

    def require_column(self, role: str, names: Sequence[str], hint: str = "") -> tuple[str, ...]:
        """Return the columns of `role` among `names`, or raise InputError with `hint` appended."""
        matches = self._find_columns(role, names) or self._find_fallback_columns(role, names)
        if not matches:
            advice = f"; {_format_mapping_advice(role)}{hint}" if self.mappable else ""
            raise InputError(f"no column for {role!r} among {list(names)}{advice}", role)
        return matches if role in _MULTI_COLUMN_ROLES else self._require_unique(role, matches)

    def _find_alternatives(
        self, fields: Mapping[str, str], names: Sequence[str]
    ) -> tuple[str, ...]:
        """Return the choice columns with fallback names, if other columns imply a choice task."""
        lacks_hypothesis = "premise" in fields and "hypothesis" not in fields
        has_answer = any(_ANSWER_NAME.fullmatch(normalize_column_name(name)) for name in names)
        alternatives = self._find_fallback_columns("choices", names)
        return alternatives if len(alternatives) > 1 and (lacks_hypothesis or has_answer) else ()

    def _get_task_fields(self) -> list[str]:
        return list(self.task.fields) if self.task else []

    def _get_required_roles(self, fields: Mapping[str, str], *, has_choices: bool) -> list[str]:
        if not self.needs_context:
            return []
        if self.task:
            return [*self.task.fields, *(["choices"] if self.task.has_choices else [])]
        if not fields:
            return ["text"]
        companions = _COMPANION_FIELDS | {"question": "choices"}
        if has_choices:
            # The choices take the hypothesis's role, as in COPA and e-CARE.
            del companions["premise"]
        inferred_fields = [role for role in fields if role not in self.mapping]
        return [companions[role] for role in inferred_fields if role in companions]

    def _find_columns(self, role: str, names: Sequence[str]) -> tuple[str, ...]:
        if mapped_name := self.mapping.get(role) or self.saved.get(role):
            if matches := self._find_named_column(role, mapped_name, names):
                return matches
            match_lists = [
                self._find_named_column(role, listed_name, names)
                for listed_name in _split_names(mapped_name)
            ]
            if role in _MULTI_COLUMN_ROLES and any(match_lists):
                if not all(match_lists):
                    raise InputError(f"not all of {mapped_name!r} are among {list(names)}", role)
                return tuple(name for (name,) in match_lists)
            # A JSON row may omit its label or explanation, but not its text.
            if role in self.mapping and role not in _ROLES:
                raise InputError(
                    f"no column {mapped_name!r} (mapped to {role}) among {list(names)}"
                )
        if role in self.mapping:
            return ()
        unmapped_names = self._get_unmapped_names(names)
        normalized_role = normalize_column_name(role)
        if exact_matches := [
            name for name in unmapped_names if normalize_column_name(name) == normalized_role
        ]:
            return self._require_unique(role, exact_matches)
        matches = _filter_names(_PATTERNS.get(role), unmapped_names)
        return matches if role in _MULTI_COLUMN_ROLES else self._require_unique(role, matches)

    def _find_fallback_columns(self, role: str, names: Sequence[str]) -> tuple[str, ...]:
        if role in self.mapping:
            return ()
        return _filter_names(_FALLBACK_PATTERNS.get(role), self._get_unmapped_names(names))

    def _find_named_column(
        self, role: str, mapped_name: str, names: Sequence[str]
    ) -> tuple[str, ...]:
        matches = [name for name in names if name == mapped_name]
        if not matches:
            normalized = normalize_column_name(mapped_name)
            matches = [name for name in names if normalize_column_name(name) == normalized]
        return self._require_unique(role, matches)

    def _get_unmapped_names(self, names: Sequence[str]) -> list[str]:
        """Return the `names` that are not mapped, since a mapped column can have no other role."""
        mapped_keys = set(map(normalize_column_name, self._get_mapped_names()))
        return [name for name in names if normalize_column_name(name) not in mapped_keys]

    def _get_mapped_names(self) -> list[str]:
        entries = [*self.mapping.items(), *self.saved.items()]
        names = [name for _, name in entries]
        for role, name in entries:
            if role in _MULTI_COLUMN_ROLES:
                names.extend(_split_names(name))
        return names

    def _require_unique(self, role: str, matches: Sequence[str]) -> tuple[str, ...]:
        if len(matches) > 1:
            advice = f"; {_format_mapping_advice(role)}" if self.mappable else ""
            raise InputError(f"{list(matches)} could each be the {role}{advice}", role)
        return tuple(matches)


def _filter_names(pattern: re.Pattern[str] | None, names: Sequence[str]) -> tuple[str, ...]:
    matches = (name for name in names if pattern and pattern.fullmatch(normalize_column_name(name)))
    # Shorter names first, so that option10 follows option9.
    return tuple(
        sorted(
            matches,
            key=lambda name: (len(normalize_column_name(name)), normalize_column_name(name)),
        )
    )


def _split_names(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


def _format_mapping_advice(role: str) -> str:
    name = "A,B,C" if role == "choices" else "NAME"
    return f"name it with --column {role}={name}, or data.columns.{role}={name} in a job"
