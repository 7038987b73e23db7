"""What all sections share: frozen, strict about unknown keys, documented field by field."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from joulefl.core.files import user_path

T = TypeVar("T")
MAX_BATCH, MAX_DEVICES = 65_536, 10_000


class Section(BaseModel):
    """One table of a scenario file. A field's docstring is its line in the reference and in `init`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _no_booleans_as_numbers(cls, values: Any) -> Any:
        for name, value in values.items() if isinstance(values, dict) else ():
            field = cls.model_fields.get(name)
            if isinstance(value, bool) and field and field.annotation not in (bool, bool | None):
                raise ValueError(f"{name} cannot be {str(value).lower()}")
        return values

    def require_ordered(self, low: str, high: str) -> None:
        """Refuse a lower bound above its upper bound."""
        if getattr(self, low) > getattr(self, high):
            raise ValueError(f"{low} ({getattr(self, low):g}) is above {high} ({getattr(self, high):g})")


def folded(value: Any) -> Any:
    """Spell a built-in name as we do: ``Fashion_MNIST`` is ``fashion-mnist``. Import paths stay as typed."""
    return value.strip().lower().replace("_", "-") if isinstance(value, str) and ":" not in value else value


def as_list(value: Any) -> list[Any]:
    """A setting that takes a list also takes a single value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _absolute(path: str) -> str:
    """Anchor a path at the working folder, so that a stored scenario runs from anywhere."""
    return str(Path.cwd() / user_path(path))


def _import_path(path: str) -> str:
    source, _, name = path.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError("write an import path as file.py:name or module:name")
    return f"{_absolute(source)}:{name}" if source.endswith(".py") else path


def name_or_import_path(names: Collection[str]) -> AfterValidator:
    """Accept one of our own `names`, or the import path of a user's plug-in."""

    def check(name: str) -> str:
        if ":" in name:
            return _import_path(name)
        if name not in names:
            hint = "".join(f"did you mean {near}? " for near in get_close_matches(name, names, 1))
            raise ValueError(f"{hint}choose {', '.join(names)}, or your own as file.py:name")
        return name

    return AfterValidator(check)


Folded = BeforeValidator(folded)
FilePath = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), AfterValidator(_absolute)
]
ImportPath = Annotated[str, AfterValidator(_import_path)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Batch = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Bits = Annotated[float, Field(ge=0.1, le=32)]
Frequency = Annotated[float, Field(ge=1e6, le=1e12)]
Kappa = Annotated[float, Field(gt=0, le=1e-18)]
Cycles = Annotated[float, Field(gt=0, le=1e15)]
TorchDevice = Annotated[str, Folded, Field(pattern=r"^(cpu|cuda(:\d+)?|mps)$")]

#: One value for all devices, or a list that is repeated until every device has one.
PerDevice = Annotated[tuple[T, ...], BeforeValidator(as_list), Field(min_length=1)]
