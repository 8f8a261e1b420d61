"""What the sections of a stack are made from."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kiln.errors import choices
from kiln.stack import fields as f


class UnknownKeyError(ValueError):
    def __init__(self, key: str, valid: list[str]) -> None:
        super().__init__(f'unknown key "{key}"\n{choices(key, valid)}')
        self.key = key


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise UnknownKeyError(key, list(cls.model_fields))
        # A key with nothing after it is a key left out.
        return {key: value for key, value in data.items() if value is not None}


class Additions(Model):
    before_packages: f.Texts = ()
    """**Shell commands** that run before packages are installed, perhaps to add an apt source."""
    packages: f.SystemPackages = ()
    """System packages to install with apt."""
    conda_environments: dict[f.Name, f.CondaSpecs] = Field(default_factory=dict)
    """Maps a folder of /opt/conda to conda-forge packages. Their programs are put on `PATH`."""
    python_packages: f.Requirements = ()
    """Python requirements to install. The lock pins them and their dependencies by hash."""
    setup: f.Texts = ()
    """**Shell commands** that run after the packages are installed."""
