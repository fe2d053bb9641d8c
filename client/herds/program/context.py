"""The `ctx` that a program gets."""

from __future__ import annotations

from functools import partial

from herds.calls import Context
from herds.program.mailbox import Mailbox
from herds.program.team import Team
from herds.session import regions
from herds.session.session import Session


class ProgramContext(Context, Team):
    """One rank of a run: a client that lives on a node, and a member of a team."""

    pe: int

    def __init__(self, session: Session, mailbox: Mailbox) -> None:
        Context.__init__(self, mailbox.npes, mailbox.pe)
        Team.__init__(self, mailbox)
        self._use(session)

    def _end_region(self, session: Session, region: regions.Region) -> None:
        # Nothing is synced here: the end of the run does that, once.
        regions.settle(session, region, partial(self.agree, "comm_region()"))
