"""The outcome of a check."""

from typing import NamedTuple

from trainmark.accept.evidence import Member
from trainmark.records.acceptance import Cause, CheckResult, Status


class Finding(NamedTuple):
    """A check's outcome, before it is given a name and a place."""

    status: Status
    detail: str
    cause: Cause | None = None

    def on(self, name: str, member: Member, **figures: float | str | None) -> CheckResult:
        cause = self.cause if self.status == "failed" else None
        values = {"name": name, **self._asdict(), "cause": cause, **member._asdict(), **figures}
        return CheckResult.model_validate(values)


WHOLE_CLUSTER = Member(())
