"""Running an agent on tasks, in groups, and giving the rewards. It is a client of the router and nothing more."""

from slime_router.runner.episode import Attempted, AttemptedGroup, Endpoint, Episode, Retry
from slime_router.runner.report import Report
from slime_router.runner.runner import Runner

__all__ = ["Attempted", "AttemptedGroup", "Endpoint", "Episode", "Report", "Retry", "Runner"]
