"""A set of tasks with all that is said of how to play it, as flags, as keywords or in a run file."""

import math
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json, Sampling
from slime_router.runner.commands import OWN_VARIABLES, variable_for
from slime_router.runner.roles import Roles
from slime_router.runner.tasks import Fields

OWN_FIELDS = {"timeout", "timeout_reward", "train", "group_id", "size", "spare", "owner_key"}
# Forced while it trains. A trainer compares with the model's own logprobs, whatever an agent would like to sample with.
PLAIN_SAMPLING: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
}


class TaskSet(Roles, kw_only=True, forbid_unknown_fields=True):
    tasks: Any  # A file, or the tasks themselves.
    name: str = ""  # Only a run file's sets have one.
    group_size: int = 8
    passes: int = 1
    weight: float = 1
    every: int | None = None  # An evaluation is played again after this many weight versions.
    evaluate: bool = False
    shuffle: bool = False
    seed: int = 0
    temperature: float | None = None
    favour_informative: bool = False
    prompt_field: str = "prompt"
    require: tuple[str, ...] = ()
    session: Any = None

    def __post_init__(self) -> None:
        for name in ("group_size", "passes", "weight", "every", "timeout", "grader_timeout"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise RouterError(f"{name} must be above 0")
        if self.every and not self.evaluate:
            raise RouterError("`every` is for an evaluation")
        if self.favour_informative and (self.evaluate or self.group_size < 2):
            raise RouterError(
                "there is nothing to favour in an evaluation, which plays every task, or in groups of one"
            )
        self._check_shown()
        constraints = Sampling(self.settings["sampling_params"]).constraints
        if constraints and not (self.evaluate or self.settings.get("train_constrained")):
            advice = "evaluate instead, or give the session train_constrained"
            raise RouterError(f"no token would train with these sampling parameters ({constraints[0]}): {advice}")

    def _check_shown(self) -> None:
        fields = dict(zip(OWN_VARIABLES, ("id", self.prompt_field, None), strict=True))
        for field in self.show:
            if fields.setdefault(variable_for(field), field) != field:
                raise RouterError(f"{field!r} cannot be shown, since {variable_for(field)} has another use")

    @property
    def roles(self) -> Roles:
        return Roles(**{name: getattr(self, name) for name in Roles.__struct_fields__})

    @property
    def fields(self) -> Fields:
        return Fields(self.prompt_field, (*self.require, *self.show))

    @property
    def settings(self) -> Json:
        """For each episode's session."""
        if not isinstance(self.session or {}, dict):
            raise RouterError("`session` must be an object of a session's fields")
        settings: Json = dict(self.session or {})
        if settings.keys() & OWN_FIELDS:
            raise RouterError(f"the runner sets a session's {min(settings.keys() & OWN_FIELDS)} itself")
        if not isinstance(settings.get("metadata") or {}, dict):
            raise RouterError("a session's metadata must be an object, since the runner adds to it")
        sampling = _sampling(settings.get("sampling_params") or {}, self.temperature, self.evaluate)
        return settings | {"sampling_params": sampling, "train": not self.evaluate}


def _sampling(given: object, temperature: float | None, evaluates: bool) -> Json:
    """What the sessions force."""
    if not isinstance(given, dict):
        raise RouterError("a session's sampling_params must be an object")
    if temperature is not None:
        if not 0 <= temperature < math.inf:
            raise RouterError("the temperature must be a number, and not negative")
        if given.get("temperature", temperature) != temperature:
            raise RouterError("the session's sampling_params have another temperature: give it only once")
        given = given | {"temperature": temperature}
    return given if evaluates else PLAIN_SAMPLING | given
