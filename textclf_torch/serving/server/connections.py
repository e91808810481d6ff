"""Close the connections of clients that neither finish a request nor read their answer."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

# A connection is looked at this often, so one that has stalled lasts at most twice as long.
IDLE_SECONDS = 15.0


class Connection(H11Protocol):
    """uvicorn times a connection only between two requests, and waits for all others to end."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, earlier: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_on_client = unsent or self.cycle is None or self.cycle.response_complete
        state = (self.cycle, unsent) if waits_on_client else None
        self._timer: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._watch, state)
        if state and state == earlier:
            self.transport.abort()
