"""Close the connections of clients that neither finish a request nor read their answer."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

# A connection is checked at this interval, so a stalled one is closed within two intervals.
IDLE_SECONDS = 15.0


class TimedConnection(H11Protocol):
    """A connection that aborts when its client stalls. uvicorn times out only between requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._poll(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _poll(self, previous: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_on_client = unsent or self.cycle is None or self.cycle.response_complete
        state = (self.cycle, unsent) if waits_on_client else None
        self._timer: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._poll, state)
        if state and state == previous:
            self.transport.abort()
