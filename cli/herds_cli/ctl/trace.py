"""`herdsctl trace`: record the ranks' timelines, and write them in the Trace Event format."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec

from herds_cli.ctl.options import connect_to_look, peers_option
from herds_cli.ctl.terminal import counted, exit_if_partial
from herds_proto.keys import parse
from herds_proto.monitoring import EVENTS_MAX, Event, Recording, StartTrace, StopTrace
from herds_proto.notation import printable, spell

_COLLECTION_S = 30.0
_GAP_NS = 2  # Or a viewer's rounding could make neighbouring slices overlap.
_TRACKS = {"kernel": 1, "program": 2, "transfers": 3}


@click.command()
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="trace.json",
    show_default=True,
    help="The file to write.",
)
@click.option(
    "--seconds",
    "-s",
    type=click.FloatRange(0, 86_400),
    default=10.0,
    show_default=True,
    help="How long to record. Ctrl-C ends it sooner, and still writes the file.",
)
@click.option(
    "--limit",
    type=click.IntRange(1, EVENTS_MAX),
    default=100_000,
    show_default=True,
    help="The most events to keep for each rank.",
)
@peers_option
def trace(output: Path, seconds: float, limit: int) -> None:
    """Record kernels, programs and transfers as a timeline that Perfetto opens.

    \b
    Examples:
      herdsctl trace
      herdsctl trace --seconds 60 -o training.json
    """
    from herds.session.monitoring import ask

    with connect_to_look() as cluster:
        started, missing = ask(cluster._session, StartTrace(limit), type(None))
        if not started:
            exit_if_partial(missing)
        output.touch()  # Fail now, and not after the recording.
        with contextlib.suppress(KeyboardInterrupt):
            click.echo(f"Recording for {seconds:g} s, or until Ctrl-C.", err=True)
            time.sleep(seconds)
        stops = dict.fromkeys(started, StopTrace())
        recordings, lost = ask(cluster._session, stops, Recording, _COLLECTION_S)
    events = {rank: recording.events for rank, recording in recordings.items()}
    if recordings:
        with output.open("wb") as file:
            file.write(b'{"traceEvents":[')
            for number, event in enumerate(_trace_events(events)):
                file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
            file.write(b"\n]}\n")
        total = counted(sum(map(len, events.values())), "event")
        click.echo(f"Wrote {total} to {printable(str(output))}.")
    for rank, recording in recordings.items():
        if recording.dropped:
            click.echo(f"Rank {rank} dropped {recording.dropped:,} events over --limit.", err=True)
    exit_if_partial(missing | lost)


def _trace_events(events: Mapping[int, list[Event]]) -> Iterator[dict[str, Any]]:
    """A rank is a process. A pull is drawn from when its owner sent it to when it arrived."""
    everything = list(itertools.chain.from_iterable(events.values()))
    zero_ns = min((event.start_ns for event in everything), default=0)
    sendings: defaultdict[bytes, list[int]] = defaultdict(list)
    for event in everything:
        if event.kind == "sent":
            sendings[event.address].append(event.start_ns)
    pulls = itertools.count()
    for rank, own in events.items():
        pid = rank + 1  # Viewers take process 0 for the idle task.
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"PE {rank}"}}
        for track, number in _TRACKS.items():
            thread = {"pid": pid, "tid": 10 * pid + number}
            yield {"ph": "M", **thread, "name": "thread_name", "args": {"name": track}}
        for event in own:
            base = {
                "pid": pid,
                "tid": 10 * pid + _TRACKS.get(event.kind, _TRACKS["transfers"]),
                "cat": event.kind,
                "name": event.name or event.kind,
                "ts": (event.start_ns - zero_ns) / 1000,
                "args": _arguments(event),
            }
            if event.kind in _TRACKS:
                yield {"ph": "X", **base, "dur": max(event.duration_ns - _GAP_NS, 0) / 1000}
            elif event.kind == "pulled":
                times = sendings[event.address]
                earlier = bisect.bisect_right(times, event.start_ns)
                sent_ns = times[earlier - 1] if earlier else event.start_ns
                base |= {"id": next(pulls), "name": f"from PE {parse(event.address).pe}"}
                yield {"ph": "b", **base, "ts": (sent_ns - zero_ns) / 1000}
                yield {"ph": "e", **base, "args": {}}
            else:
                yield {"ph": "i", **base}


def _arguments(event: Event) -> dict[str, Any]:
    arguments: dict[str, Any] = {"key": spell(parse(event.address).key)} if event.address else {}
    if event.kind not in _TRACKS:
        arguments["bytes"] = event.nbytes
    if event.partial:
        arguments["partial"] = True
    return arguments
