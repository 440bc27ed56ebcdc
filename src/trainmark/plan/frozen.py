"""Defines the frozen record that all configuration is made of."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from trainmark.errors import InputError, suggest
from trainmark.masking import masked
from trainmark.wording import format_value

Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8"]
KernelMode = Literal["auto", "tuned", "plain"]
Loader = Literal["dali", "torch"]
Scaling = Literal["keep-batch", "rescale"]
Source = Literal["published", "derived"]


class Record(BaseModel):
    """A pydantic model that is frozen, refuses unknown keys, and words its errors for users."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, origin: object) -> Self:
        """Validate `values`; an error names `origin`, the file or option they came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = " ".join(cls._describe(problem) for problem in error.errors()[:5])
            raise InputError(f"{origin}: {problems}") from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            fix = suggest(key, cls.model_fields) if len(problem["loc"]) == 1 else "Remove it."
            return f"unknown key {key}. {fix}"
        if problem["type"] == "missing":
            return f"{key} is missing. Add it."
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not message.endswith("?"):
            message += "."
        given = problem["input"]
        # Masked first, since an address that is cut short may no longer look like one.
        shown = masked(repr(given) if isinstance(given, str) else format_value(given))
        return f"{key} cannot be {shown:.80}. {message}" if key else message

    def replace(self, origin: object = "The configuration", /, **changes: Any) -> Self:
        """Return a validated copy with `changes`."""
        values = {key: getattr(self, key) for key in type(self).model_fields}
        return self.parse({**values, **changes}, origin)
