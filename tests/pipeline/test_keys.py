from dataclasses import dataclass

from dinex.pipeline import keys


@dataclass(frozen=True)
class ExtendedConfig:
    new_setting: int = 0
    second: str = "b"
    first: str = "a"


def test_new_setting_joins_a_key_only_when_it_is_not_at_its_default(monkeypatch):
    monkeypatch.setitem(keys._STORED_FIELDS, ExtendedConfig, "first second")
    assert list(keys.serialize_config(ExtendedConfig()).items()) == [
        ("first", "a"),
        ("second", "b"),
    ]
    assert keys.serialize_config(ExtendedConfig(new_setting=1))["new_setting"] == 1
