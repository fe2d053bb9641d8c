"""Virtual time: one queue of events, and tasks that block without threads."""

import heapq
import itertools
import random

from greenlet import getcurrent, greenlet


class Clock:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.events = 0
        self._queue = []
        self._order = itertools.count()

    def after(self, delay, action, *args):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, args))

    def run(self, until, seconds):
        """Pass time until a condition holds. False if `seconds` were not enough."""
        deadline = self.now + seconds
        while not until():
            if not self._queue or self._queue[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, action, args = heapq.heappop(self._queue)
            self.events += 1
            action(*args)
        return True


class Task:
    """Blocking code. What it raises comes out of `Clock.run`."""

    def __init__(self, clock, function, *args):
        self.done = False
        self._clock = clock
        self._greenlet = greenlet(lambda: self._run(function, args))
        clock.after(0, self.resume)

    def _run(self, function, args):
        try:
            function(*args)
        finally:
            self.done = True

    def resume(self):
        if not self.done:
            self._greenlet.parent = getcurrent()
            self._greenlet.switch()

    def pause(self):
        """Block until the next `resume`, which may have been meant for an earlier pause."""
        self._greenlet.parent.switch()

    def sleep(self, seconds):
        until = self._clock.now + seconds
        self._clock.after(seconds, self.resume)
        while self._clock.now < until:
            self.pause()

    def throw(self, error):
        if self._greenlet:
            self._greenlet.parent = getcurrent()
            self._greenlet.throw(error)
        self.done = True
