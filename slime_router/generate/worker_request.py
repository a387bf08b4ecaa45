"""What one attempt asks of its worker."""

from typing import NamedTuple

from radix.spelling import spell_ids
from slime_router.errors import PromptTooLong, WorkerError
from slime_router.fleet.worker import Worker
from slime_router.generate.attempt import Attempt
from slime_router.generate.output import Output
from slime_router.generate.prepared import Prepared
from slime_router.generation import WorkerRequest


class MediaFindings(NamedTuple):
    """What a worker makes of a prompt's media, which only its refusal tells."""

    needs_text: bool = False  # Some processors take only text.
    added_tokens: int = 0

    def after(self, error: WorkerError, worker: Worker, prepared: Prepared) -> "MediaFindings":
        """Each thing is learnt once, so the same findings mean that another try is of no use."""
        sent_ids = prepared.text is None and not (self.needs_text or worker.wants_media_as_text)
        if error.status == 500 and sent_ids:
            return self._replace(needs_text=True)
        added = (worker.engine.prompt_length_in(error) or 0) - prepared.pending.length
        if prepared.request.fits_context and not self.added_tokens and added > 0:
            return self._replace(added_tokens=added)
        return self


def worker_request(
    prepared: Prepared, output: Output, attempt: Attempt, media: MediaFindings, *, stream: bool, stream_interval: int
) -> WorkerRequest:
    request, worker = output.request, attempt.route.worker
    length = output.prompt_length + len(output.ids)
    sampling = request.sampling.after(len(output.ids)) if output.ids else request.sampling
    bounds = request.max_length, worker.config.most_tokens if request.fits_context else None
    most = min(filter(None, bounds), default=None)
    if most:
        expanded = length + media.added_tokens
        if expanded >= most:
            raise PromptTooLong(expanded, most - 1)
        if sampling.budget is None and most == request.max_length:
            sampling = sampling.with_defaults({"max_new_tokens": most - expanded})
        sampling = sampling.within(most - expanded)
    text = prepared.text
    if request.media and (media.needs_text or worker.wants_media_as_text):
        text = text or prepared.as_text()
    experts_start = None if request.experts_start is None else output.experts_end or prepared.known_experts
    return WorkerRequest(
        generation=request,
        rid=attempt.rid,
        ids=[*prepared.ids, spell_ids(output.ids)],
        text=text,
        length=length,
        vocab_size=prepared.model.vocab_size,
        sampling=sampling,
        stream=stream,
        resumed=bool(output.ids),
        rank=attempt.route.rank,
        experts_start=experts_start,
        stream_interval=stream_interval,
        salt=attempt.salt,
    )
