"""Decides whether a call is worth recording."""


class Patience:
    """A recording costs many calls' time. Once several were wasted, they come ever more rarely."""

    _FREE, _CALLS_TO_REPAY, _LONGEST_PAUSE = 12, 64, 4096

    def __init__(self) -> None:
        self._debt, self._pause, self._has_just_failed = 0.0, 0, False
        self.reason = ""

    def wasted(self, reason: str) -> None:
        self._debt, self.reason = self._debt + 1, reason
        self._pause = min(int(4 ** min(self._debt - self._FREE, 8)), self._LONGEST_PAUSE)

    def failed(self, reason: str) -> None:
        """One failure may be a cache being filled. Two in a row are a habit."""
        if self._has_just_failed:
            self._debt = max(self._debt, self._FREE + 1)
        self._has_just_failed = True
        self.wasted(reason)

    def repaid(self) -> None:
        self._has_just_failed = False
        if self._debt > 0:
            self._debt -= 1 / self._CALLS_TO_REPAY

    def allows_recording(self) -> bool:
        self._pause -= 1
        return self._pause < 0
