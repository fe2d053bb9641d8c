"""The operations that travel on a link, as MessagePack arrays that start with their tag.

Definitions change a shard: they are sequenced, resent until durable and applied exactly once.
Requests change nothing that lasts, and are asked again after a reconnect. Definitions are also
journal records, so their tags and fields are part of the journal's format. A field of type `Any`
holds a value in its stored form.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from herds_proto.errors import Fault
from herds_proto.keys import Address, Field
from herds_proto.monitoring import AnyQuery, Output


class Op(Struct, array_like=True, gc=False):
    pass


class Builtin(IntEnum):
    """Kernels that every node has. No user's code has an id this small."""

    ALIAS = 1  # The value of the one input.
    PICK = 2  # Item `args[0]` of a transform's several outputs.
    CONCAT = 3  # The inputs joined; if they are spans, `args` is the whole range.
    ASSEMBLE = 4  # A key or span, cut from its holders.
    TRIAL = 5  # The ballot of the `Trial` in `args[0]`.
    VOTE = 6  # The result that most ballots agree on; `args` is the recipe and the attempt.
    FINISH = 7  # The one input, once its device has computed it.
    DOWNLOAD = 8  # The one input, brought from its device to the host.
    LIST = 9  # A span of single keys: the values of the inputs, or those in `args`.


class Options(Op):
    """What is unusual about a transform. One that defines a span always has these."""

    outputs: int = 0  # If not 0, the kernel returns this many values.
    mapping: Literal["", "each", "vectorized"] = ""
    replicas: int = 1
    spread: bool = False
    retries: int = 0
    validate: int | str | None = None
    validate_captures: tuple[Any, ...] = ()
    keywords: tuple[str, ...] = ()  # The names under which the last `args` are passed.
    device: Literal["cpu", "gpu", "auto"] = "cpu"


class Selection(Op):
    """Keys and spans on any PEs, and whole namespaces."""

    addresses: list[Address]
    namespaces: list[Field]


# Definitions


class Put(Op, tag=1):
    out: Address
    value: Any
    block: bool = False  # Whether `out` is a span, which saves parsing every address.


class Transform(Op, tag=2):
    """A recipe. The node replaces a registered name by its code before it keeps one."""

    out: Address
    code: int | str
    inputs: tuple[Address, ...] = ()
    args: tuple[Any, ...] = ()
    captures: tuple[Any, ...] = ()
    options: Options | None = None
    eager: bool = False  # A region will ask for it, so it may as well start now.


class Upload(Op, tag=3):
    """Code for later recipes. The node keeps it for this sender even while none uses it."""

    code: int
    name: str
    payload: Any


class ForgetUploads(Op, tag=4):
    """Frees what was uploaded before the previous `ForgetUploads`, as no late recipe names it."""


class Name(Op, tag=5):
    name: str
    code: int
    captures: tuple[Any, ...]


class Evaluate(Op, tag=6):
    """Compute a key now, with nobody waiting for it."""

    address: Address


class Keep(Op, tag=7):
    """Store evaluated keys by value and forget their recipes."""

    addresses: list[Address]


class Remove(Op, tag=8):
    """Delete keys. Each block that is selected in part gives way to the rest, in `splits`.

    An empty split is for a block that cannot be evaluated: its rest stays lazy. A block that no
    longer fits its split is left as it is.
    """

    selection: Selection
    splits: dict[Address, list[Put]]


class Goodbye(Op, tag=9):
    """The sender is done, and all that it sent is durable."""


class Lease(Op, tag=70):
    """The namespace is the sender's alone. It goes when the sender leaves, or stays away."""

    namespace: str


class Release(Op, tag=71):
    """Delete leased keys in one step: their sender knows that nothing needs them any more."""

    selection: Selection


Definition: TypeAlias = (
    Put | Transform | Upload | ForgetUploads | Name | Evaluate | Keep | Remove | Goodbye
    | Lease | Release
)  # fmt: skip


# Requests


class Call(Op):
    """A request that ends with an `Answer` or a `Failure` that carries its id."""

    id: int


class Ping(Call, tag=20):
    """Answers once the earlier definitions on this link are applied."""


class Sync(Call, tag=21):
    """Answers once all that the node has applied is durable."""


class Fetch(Call, tag=22):
    """Answers with the values."""

    addresses: list[Address]
    wait: bool


class Settle(Call, tag=23):
    """Evaluates keys, and reports what their kernels define in `Spawned` replies."""

    addresses: list[Address]
    on_host: bool = False  # Whether a value that is only on a device will not do.


class Survey(Call, tag=24):
    """Answers with what waits on this node, as rows `[address, inputs or nil if undefined]`.

    Rows with an empty address hold what the given calls still need. There are no rows if nothing
    is stuck or, unless `thorough`, if there are many and the node is making progress.
    """

    calls: list[int]
    thorough: bool


class Lookahead(Call, tag=58):
    """Answers with rows `[address, inputs that it lacks]`, for those that have yet to run among the
    node's `count` newest recipes.

    With a `count` of 0 the node chooses, and has no rows unless a long, thin demand is crossing it.
    """

    count: int


class Expect(Call, tag=59):
    """Evaluates keys that the caller's other calls will need. It has no answer."""

    addresses: list[Address]


class Contains(Call, tag=25):
    """Answers with a bool for each address."""

    addresses: list[Address]


class ListKeys(Call, tag=26):
    """Answers with the next page of addresses in byte order; an empty page is the last."""

    namespace: Field | None
    after: Address


class Derived(Call, tag=27):
    """Answers with what derives from the selection through recipes on this node."""

    selection: Selection


class Affected(Call, tag=28):
    """Answers with whether the node may have or get a copy of a selected key, and then with what
    must outlive a delete, as rows `[address, sources, rest]`.

    A direct dependent comes with the selected `sources` that it reads, and a block that is selected
    in part, with the spans that make up its `rest`.
    """

    selection: Selection


class Refresh(Call, tag=29):
    """Answers once the node has heard of every deletion that these PEs have made."""

    pes: list[int]


class Inspect(Call, tag=30):
    """Answers with a `KeyInfo` for each address."""

    addresses: list[Address]


class Status(Call, tag=31):
    """Answers with a `NodeStatus`."""


class TakeTurn(Call, tag=32):
    """Answers when no other caller has the turn to run a program. `Withdraw` gives it up."""


class Run(Call, tag=33):
    """Runs one rank of a program, and answers with its result."""

    run: int
    program: Upload
    captures: tuple[Any, ...]
    args: tuple[Any, ...]


Inputs: TypeAlias = Literal["none", "unfinished", "all"]  # Which of its inputs a row lists.


class Describe(Call, tag=50):
    """Answers with a `Page` of these addresses' rows, encoded and cut into pieces."""

    addresses: list[Address]
    inputs: Inputs


class Scan(Call, tag=51):
    """Answers, as `Describe` does, with up to `limit` more of the keys that match.

    The node keeps the place under the caller's number `scan` for as long as the stream lasts.
    """

    scan: int
    resume: bool
    limit: int
    namespace: Field | None = None
    states: tuple[str, ...] = ()
    inputs: Inputs = "none"
    newest_first: bool = False


class ListCode(Call, tag=52):
    """Answers with a `CodeInfo` for each function that the node holds."""


class Cancel(Call, tag=53):
    """Fails whoever waits for these keys, or for any, and answers with how many keys that was."""

    addresses: list[Address] | None


class CancelRun(Call, tag=54):
    """Stops the running program, and answers with whether there was one."""


class Identify(Call, tag=55):
    """Answers with `NodeFacts`."""


class Restart(Call, tag=56):
    """Answers, and then the node starts afresh if it is still in this epoch."""

    epoch: int


class Stop(Call, tag=57):
    """Answers, and then the node ends as it does on SIGTERM."""


class Collect(Call, tag=72):
    """Evaluates keys, and reports each as it ends, in `Collected` and `Unsettled` replies."""

    addresses: list[Address]
    sizes: bool  # Whether to report each value's size in its place.


class Recall(Call, tag=73):
    """Takes the keys whose kernels have yet to start out of their `Collect`, and names them."""

    addresses: list[Address]


class Monitor(Call, tag=69):
    """Answers with what the query gives, encoded and cut into pieces."""

    query: AnyQuery


class Abort(Op, tag=40):
    """Stops a rank, whose `Run` then fails."""

    run: int


class Mail(Op, tag=41):
    run: int
    source: int
    serial: int  # Counts the source's letters to this rank, from 0.
    header: Any
    buffers: list[memoryview]


class Withdraw(Op, tag=42):
    id: int


class Abandon(Op, tag=47):
    """A region has ended early, and will not ask for its eager recipes."""


class Pull(Op, tag=43):
    """A peer asks for values, to be sent one by one as they become ready."""

    addresses: list[Address]


class Unpull(Op, tag=44):
    addresses: list[Address]


class Trial(Op, tag=45):
    """One replica of a peer's transform, to be pulled from `address`."""

    address: Address
    recipe: Transform
    attempt: int
    replica: int


class Returned(Op, tag=46):
    """The caller has read the large values in these files, which the node kept for it."""

    digests: list[str]


Request: TypeAlias = (
    Ping | Sync | Fetch | Settle | Survey | Contains | ListKeys | Derived | Affected | Refresh
    | Inspect | Status | TakeTurn | Run | Abort | Mail | Withdraw | Pull | Unpull | Trial | Returned
    | Describe | Scan | ListCode | Cancel | CancelRun | Identify | Restart | Monitor
    | Stop | Collect | Recall | Abandon | Lookahead | Expect
)  # fmt: skip


# Replies


class Answer(Op, tag=60):
    """Items `offset` onwards of an answer that has `total`."""

    id: int
    offset: int
    total: int
    items: list[Any]


class Failure(Op, tag=61):
    id: int
    fault: Fault


class Spawned(Op, tag=62):
    id: int
    addresses: list[Address]


class Unsettled(Op, tag=63):
    """These keys of a `Settle` or a `Collect` cannot be evaluated; the rest go on."""

    id: int
    addresses: list[Address]
    fault: Fault


class Collected(Op, tag=74):
    id: int
    addresses: list[Address]
    values: list[Any]


class Refused(Op, tag=64):
    """The first definition that was refused in a batch; the others in it stand on their own."""

    sequence: int
    fault: Fault


class Pulled(Op, tag=65):
    addresses: list[Address]
    values: list[Any]


class PullFailed(Op, tag=66):
    addresses: list[Address]
    fault: Fault


class Deleted(Op, tag=67):
    """Tells a peer to drop its copies of these keys."""

    selection: Selection


class Printed(Op, tag=68):
    """Output of the code that runs for a call or, if there is an address, for a pull."""

    id: int
    output: Output
    address: Address = b""


Reply: TypeAlias = (
    Answer | Failure | Spawned | Unsettled | Collected | Refused | Pulled | PullFailed | Deleted
    | Printed
)  # fmt: skip
