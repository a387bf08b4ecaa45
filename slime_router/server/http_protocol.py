"""uvicorn's HTTP protocol, with bounds on a request's head and on the connections that are kept alive.

httptools has no bound on a head, and a huge one takes seconds. The protocol is also a request's `Socket`.
"""

import asyncio
from typing import cast

from starlette.types import Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slime_router.core import open_files
from slime_router.web.exchange import SOCKET

MAX_HEAD_BYTES = 2**17
_BODY = b'{"error":{"message":"the URL and headers are over %d bytes","type":"request_too_large"}}' % MAX_HEAD_BYTES
_HEAD = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
REFUSAL = b"%bcontent-length: %d\r\n\r\n%b" % (_HEAD, len(_BODY), _BODY)
# A client that is still sending reads our reply only if we do not reset its connection at once.
LINGER_SECONDS = 2
# Closing a connection can cross its client's next request. So it is done only for room, and only after this long.
IDLE_SECONDS = 5
# A client that opens thousands of connections at once can take many seconds to send on the first.
UNUSED_SECONDS = 60


class BoundedHead(HttpToolsProtocol):
    _outside_body = 0  # Bytes since the last that belonged to a body. Trailers count too.
    _refused = False
    _active_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._active_at = self.loop.time()
        super().connection_made(transport)

    def say_processing(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")

    def is_behind(self, send: Send) -> bool:
        return bool(self.cycle and send == self.cycle.send)

    def write_now(self, data: bytes) -> bool:
        cycle = self.cycle
        if not cycle.chunked_encoding or cycle.response_complete or cycle.disconnected or self.flow.write_paused:
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def on_headers_complete(self) -> None:
        if self.parser.get_http_version() == "1.1":
            cast(Scope, self.scope)[SOCKET] = self
        super().on_headers_complete()
        if self.cycle and len(self.connections) > open_files.most_generations():
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        self._active_at = self.loop.time()
        super().on_response_complete()

    def close_if_idle(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            return
        if self.loop.time() - self._active_at > (IDLE_SECONDS if self.cycle else UNUSED_SECONDS):
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._outside_body += len(data)
        super().data_received(data)
        if self._outside_body > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refused = True
            self.transport.write(REFUSAL)
            self.loop.call_later(LINGER_SECONDS, self.transport.close)

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()
