"""Finds a command's own output among what a login prints before and after it."""

from collections.abc import Iterator

#: Its first byte is rare, so that hardly any output is held back for it.
MARK = "\x1empicluster-7d1f0c\x1e"
_MARK = MARK.encode()


class MarkedStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = chunks, b""
        #: Whether the last part ended with a mark, and not with the stream.
        self.is_at_mark = False

    def part(self) -> Iterator[bytes]:
        """Yield what comes before the next mark, as soon as it comes."""
        self.is_at_mark = False
        while _MARK not in self._held:
            doubted = max(n for n in range(len(_MARK)) if self._held.endswith(_MARK[:n]))
            chunk = self._take(len(self._held) - doubted)
            if chunk:
                yield chunk
            more = next(self._chunks, None)
            if more is None:
                yield self._take(doubted)
                return
            self._held += more
        yield self._take(self._held.index(_MARK))
        self._take(len(_MARK))
        self.is_at_mark = True

    def _take(self, size: int) -> bytes:
        taken, self._held = self._held[:size], self._held[size:]
        return taken
