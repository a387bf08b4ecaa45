"""Having a worker parse a reply whose format the router does not know."""

import logging
import random

from slime_router.core.errors import RouterError, Unreachable
from slime_router.core.reply import Parsed
from slime_router.fleet.fleet import Fleet
from slime_router.generate.output import Output
from slime_router.generate.served_model import parses_replies
from slime_router.models.parser import MALFORMED, checked_call

logger = logging.getLogger(__name__)

MAX_TRIES = 3


async def parse_on_worker(fleet: Fleet, output: Output) -> None:
    """If none can, the reply is all content, and flagged: the turn is sound all the same."""
    assert output.parser is not None
    parsed = Parsed(content=output.text, malformed=True)
    workers = list(filter(parses_replies, fleet.live()))
    for worker in random.sample(workers, min(len(workers), MAX_TRIES)):
        try:
            theirs = await worker.engine.parse_reply(output.text, output.parser.expected.tools)
            parsed = Parsed(theirs.reasoning.strip(), theirs.content.strip(), list(map(checked_call, theirs.calls)))
            break
        except (Unreachable, RouterError, *MALFORMED) as error:
            logger.warning("rid=%s: worker %s did not parse the reply: %s", output.request.rid, worker.url, error)
    output.parser.remember(output.text, output.finish_type, parsed)
