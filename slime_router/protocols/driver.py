"""Answering a request in any protocol. Streaming, disconnects and errors are dealt with here, once.

This is where a generation enters the router. From here it goes to `generate/loop.py`.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from slime_router.core.errors import RouterError
from slime_router.generate.attempt import StreamTarget
from slime_router.generate.loop import Generation
from slime_router.generate.output import Output
from slime_router.protocols.agents import check_agents_request
from slime_router.protocols.base import Call, DirectReply, PassThrough, Protocol, Writer, check_batch
from slime_router.protocols.media import MediaReader, has_media
from slime_router.protocols.passthrough import pass_through
from slime_router.shards.peers import FINAL_SHARD
from slime_router.web.exchange import Exchange

KEEP_ALIVE_SECONDS = 10


async def drive(protocol: Protocol, exchange: Exchange) -> None:
    stream = False
    try:
        call = await _read(protocol, exchange)
        if call is None:
            return
        stream, writer = call.requests[0].stream, call.writer
        client_for = partial(_client, writer, exchange) if stream else None
        generations = await protocol.pipeline.admit(call.requests, call.n, client_for)
        call.requests.clear()  # The generations have them now, and let go of their prompts.
        beside = _tasks_beside(generations, writer, exchange)
        try:
            await protocol.pipeline.run(generations, call.n)
        finally:
            for task in beside:
                task.cancel()
        outputs = [generation.output for generation in generations]
        if stream:
            await exchange.events(writer.last_events(outputs), more=False)
        else:
            body = writer.reply(outputs)
            await writer.commit()
            await exchange.reply(body)
    except RouterError as error:
        reply = protocol.error_reply(error)
        if exchange.started or (stream and (reply.status == 200 or protocol.tells_in_stream(error))):
            await exchange.events(protocol.error_events(reply.body), more=False)
        else:
            await exchange.reply(*reply)


async def _read(protocol: Protocol, exchange: Exchange) -> Call | None:
    """None if the request has been answered some other way. Its body is not kept beyond this."""
    body = await exchange.body()
    await protocol.pipeline.pacer.step(len(body))
    asked = await protocol.read(exchange, body)
    if isinstance(asked, DirectReply):
        await exchange.reply(*asked)
        return None
    if isinstance(asked, PassThrough):
        await pass_through(protocol.pipeline, exchange, body, asked)
        return None

    check_batch(len(asked.requests) * asked.n, protocol.config)
    await _admit_fields(asked, protocol)
    is_frozen = asked.requests[0].caller.model in protocol.pipeline.models.frozen
    may_be_elsewhere = bool(asked.requests[0].session) or not is_frozen
    if protocol.shards.count > 1 and may_be_elsewhere and exchange.header(FINAL_SHARD) != protocol.shards.name:
        shard, is_final = protocol.shards.owner(asked.requests[0].session), True
        if asked.has_home:
            shard, is_final = await protocol.shard_chooser.next_shard(asked.requests, asked.is_batch)
        if shard != protocol.shards.index:
            waiting = asyncio.create_task(_keep_waiting(exchange))  # That shard's own interim replies end here.
            try:
                await protocol.shards.forward(shard, exchange, body, is_final=is_final)
            finally:
                waiting.cancel()
            return None
    return asked


async def _admit_fields(call: Call, protocol: Protocol) -> None:
    is_agent = call.requests[0].caller.is_agent
    if is_agent:
        for request in call.requests:
            check_agents_request(request)
    if any(map(has_media, call.requests)):
        reader = MediaReader(protocol.config, protocol.pipeline.served.fleet.network.http, is_agent=is_agent)
        served = protocol.pipeline.models.named(call.requests[0].caller.model)
        call.requests[:] = [await reader.inlined(request, served) for request in call.requests]


def _client(writer: Writer, exchange: Exchange, index: int) -> StreamTarget:
    async def send(output: Output) -> None:
        events = writer.events(index, output)
        if output.finish:
            await writer.commit()
        await exchange.events(events)

    return StreamTarget(send, exchange.write_now if writer.relays else None)


def _tasks_beside(generations: list[Generation], writer: Writer, exchange: Exchange) -> list[asyncio.Task[None]]:
    """These tasks notice a client that leaves, and keep one from giving up."""
    tasks = [asyncio.create_task(_abandon_if_it_leaves(exchange, generations))]
    if generations[0].request.stream:
        tasks.append(asyncio.create_task(_keep_stream_alive(writer, exchange)))
    elif exchange.takes_interim_replies:
        tasks.append(asyncio.create_task(_keep_waiting(exchange, generations)))
    return tasks


async def _abandon_if_it_leaves(exchange: Exchange, generations: list[Generation]) -> None:
    await exchange.until_disconnected()
    for generation in generations:
        generation.abandon()


async def _keep_stream_alive(writer: Writer, exchange: Exchange) -> None:
    """A stream is silent during a pause, and while a tool call is sampled."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await exchange.events(writer.keep_alive())


async def _keep_waiting(exchange: Exchange, generations: Sequence[Generation] = ()) -> None:
    """An SDK gives up after ten silent minutes, which a pause or a suspension can outlast."""
    while exchange.takes_interim_replies:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        if not generations or any(one.attempt is None or one.attempt.route.is_paused for one in generations):
            exchange.say_processing()
