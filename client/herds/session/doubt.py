"""Tells a failure that stands from the old failure of a key that the caller has defined anew."""

from __future__ import annotations

from herds.session.calls import Calls
from herds_proto import ops
from herds_proto.keys import Address, owner


class Doubt:
    def __init__(self, calls: Calls, confirmed: int | None) -> None:
        """`confirmed` is the session's `setbacks`, unless a node has yet to confirm a key."""
        self.has_asked_again = False
        self._calls, self._confirmed = calls, confirmed

    def remains(self, origin: Address) -> bool:
        """Whether to ask again after a failure that came from `origin`."""
        calls = self._calls
        before, self._confirmed = self._confirmed, calls.session.reconfirm(calls.seconds_left)
        if self._confirmed == before and not (self.has_asked_again and self._is_mended(origin)):
            return False
        self.has_asked_again = True
        return True

    def _is_mended(self, origin: Address) -> bool:
        """Whether a key has lost the failure that it passed on, which may still be travelling."""
        session = self._calls.session
        if not origin or session.line(pe := owner(origin)).is_lost:
            return False
        with Calls(session, self._calls.seconds_left) as probe:
            call = probe.ask(pe, ops.Inspect, [origin])
            probe.finish()
            return bool(probe.answers[call][0]["state"] != "failed")
