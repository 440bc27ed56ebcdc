"""A piece of work for all ranks of a job. Imports no torch."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar

from trainmark.plan.plan import Plan

if TYPE_CHECKING:
    from trainmark.launch.ranks import JoinedRanks

Outcome = TypeVar("Outcome")


class Task(ABC, Generic[Outcome]):
    """A task and its outcome travel between processes, so pickle must be able to store both."""

    @abstractmethod
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> Outcome:
        """Runs on every rank."""
