"""Answering a request in any protocol. Streaming, disconnects and errors are dealt with here, once.

This is where a generation enters the router. From here it goes to `generate/loop.py`.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from slime_router.errors import RouterError
from slime_router.generate.attempt import Client
from slime_router.generate.output import Output
from slime_router.protocols.agents import check_agents_request
from slime_router.protocols.base import Call, PassThrough, Protocol, Reply, Writer, check_batch
from slime_router.protocols.media import MediaReader, has_media
from slime_router.protocols.passthrough import pass_through
from slime_router.services import Services
from slime_router.shards.peers import FINAL_SHARD
from slime_router.web.exchange import Exchange

KEEP_ALIVE_SECONDS = 10


async def drive(protocol: Protocol, services: Services, exchange: Exchange) -> None:
    stream = False
    try:
        call = await _read(protocol, services, exchange)
        if call is not None:
            stream = call.requests[0].stream
            await _generate(call, services, exchange, stream)
    except RouterError as error:
        reply = protocol.error_reply(error)
        if exchange.started or (stream and (reply.status == 200 or protocol.tells_in_stream(error))):
            await exchange.events(protocol.error_events(reply.body), more=False)
        else:
            await exchange.reply(*reply)


async def _read(protocol: Protocol, services: Services, exchange: Exchange) -> Call | None:
    """None if the request has been answered some other way. Its body is not kept beyond this."""
    body = await exchange.body()
    await services.pipeline.pacer.step(len(body))
    asked = await protocol.read(exchange, body)
    if isinstance(asked, Reply):
        await exchange.reply(*asked)
        return None
    if isinstance(asked, PassThrough):
        await pass_through(services.pipeline, exchange, body, asked)
        return None

    check_batch(len(asked.requests) * asked.n, services.config)
    await _admit_fields(asked, services)
    is_frozen = asked.requests[0].caller.model in services.pipeline.models.frozen
    may_be_elsewhere = bool(asked.requests[0].session) or not is_frozen
    if services.shards.count > 1 and may_be_elsewhere and exchange.header(FINAL_SHARD) != services.shards.name:
        shard, is_final = services.shards.owner(asked.requests[0].session), True
        if asked.has_home:
            shard, is_final = await services.homes.next_shard(asked.requests, asked.is_batch)
        if shard != services.shards.index:
            waiting = asyncio.create_task(_keep_waiting(exchange))  # That shard's own interim replies end here.
            try:
                await services.shards.forward(shard, exchange, body, is_final=is_final)
            finally:
                waiting.cancel()
            return None
    return asked


async def _admit_fields(call: Call, services: Services) -> None:
    is_agent = call.requests[0].caller.is_agent
    if is_agent:
        for request in call.requests:
            check_agents_request(request)
    if any(map(has_media, call.requests)):
        reader = MediaReader(services.config, services.served.fleet.network.http, is_agent=is_agent)
        served = services.pipeline.models.named(call.requests[0].caller.model)
        call.requests[:] = [await reader.inlined(request, served) for request in call.requests]


async def _generate(call: Call, services: Services, exchange: Exchange, stream: bool) -> None:
    writer, pipeline = call.writer, services.pipeline

    async def send_events(index: int, output: Output) -> None:
        events = writer.events(index, output)
        if output.finish:
            await writer.commit()
        await exchange.events(events)

    def client_for(index: int) -> Client:
        # Events are relayed only after the first, which has begun the response.
        return Client(partial(send_events, index), exchange.write if writer.relays else None)

    async def watch() -> None:
        await exchange.until_disconnected()
        for generation in generations:
            generation.abandon()

    def is_waiting() -> bool:
        return any(one.attempt is None or one.attempt.route.is_paused for one in generations)

    generations = await pipeline.admit(call.requests, call.n, client_for if stream else None)
    call.requests.clear()  # The generations have them now, and let go of their prompts.
    beside = [asyncio.create_task(watch())]
    if stream:
        beside.append(asyncio.create_task(_keep_stream_alive(writer, exchange)))
    elif exchange.takes_interim_replies:
        beside.append(asyncio.create_task(_keep_waiting(exchange, is_waiting)))
    try:
        await pipeline.run(generations, call.n)
    finally:
        for task in beside:
            task.cancel()
    outputs = [generation.output for generation in generations]
    if stream:
        await exchange.events(writer.last_events(outputs), more=False)
    else:
        reply = writer.reply(outputs)
        await writer.commit()
        await exchange.reply(reply)


async def _keep_stream_alive(writer: Writer, exchange: Exchange) -> None:
    """A stream is silent during a pause, and while a tool call is sampled."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await exchange.events(writer.keep_alive())


async def _keep_waiting(exchange: Exchange, is_waiting: Callable[[], bool] = lambda: True) -> None:
    """An SDK gives up after ten silent minutes, which a pause or a suspension can outlast."""
    while exchange.takes_interim_replies:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        if is_waiting():
            exchange.say_processing()
