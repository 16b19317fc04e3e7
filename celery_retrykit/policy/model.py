"""The base of everything that users configure: frozen, strict about keys, and plain in its errors."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from celery_retrykit.policy.errors import PolicyError, brief, suggest


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    #: The fields that may be given by position.
    positional: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *args: Any, **fields: Any) -> None:
        cls = type(self)
        if len(args) > len(cls.positional):
            raise PolicyError(
                f"{cls.__name__} takes {len(cls.positional)} positional arguments; name the rest."
            )
        for key, value in zip(cls.positional, args, strict=False):
            if key in fields:
                raise PolicyError("given both by position and by name.", key)
            fields[key] = value
        for key, value in fields.items():
            if key not in cls.model_fields:
                shown = "a secret" if key.upper().startswith(("ENCR", "ALERT")) else brief(value)
                raise PolicyError(f"unknown key (set to {shown}). {cls.advise(key, value)}", key)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise _explain(error) from None

    @classmethod
    def advise(cls, key: str, value: object) -> str:
        """What to write instead of an unknown key."""
        return suggest(key, cls.model_fields)

    def written(self) -> dict[str, Any]:
        """The fields that the user set."""
        return {key: getattr(self, key) for key in type(self).model_fields if key in self.model_fields_set}


def _explain(error: ValidationError) -> PolicyError:
    first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"])
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, PolicyError):
        return cause.under(key)
    if first["type"] == "model_type":
        return PolicyError(f"{brief(first['input'])} is not valid. Write a dict of options.", key)
    if first["type"] == "missing":
        return PolicyError("this key is required.", key)
    return PolicyError(f"{brief(first['input'])} is not valid. {first['msg']}.", key)


def keywords(value: object) -> dict[str, Any]:
    """A mapping from settings, ready to be passed as keyword arguments."""
    if not isinstance(value, Mapping):
        raise PolicyError(f"expected a dict, not {brief(value)}.")
    return {str(key): item for key, item in value.items()}


def one_of(*choices: str) -> BeforeValidator:
    """Accept a word from `choices`, in any letter case."""

    def choose(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise PolicyError(f"{brief(value)} is not valid. {suggest(value, choices)}")
        return word

    return BeforeValidator(choose)


def _listed(value: object) -> object:
    return value if value is None or isinstance(value, list | tuple | set | frozenset | range) else [value]


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise PolicyError(f"{value} is not a number.")
    return value


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


#: Lets one item stand for a list of one.
Listed = BeforeValidator(_listed)
NotBool = BeforeValidator(_not_bool)
Count = Annotated[int, Field(ge=1), NotBool]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_stripped)]
Names = Annotated[tuple[Name, ...], Listed]
