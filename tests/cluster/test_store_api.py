"""The typed gRPC API, health and reflection, through generated stubs and through grpcurl."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import herds
from herds_proto.v1 import store_pb2 as pb
from herds_proto.v1.store_pb2_grpc import StoreStub
from herds_server.net.store import CALLS_MAX
from tests.cluster.nodes import Nodes
from tests.cluster.signals import Gate, Tally, eventually
from tests.cluster.wire import open_channel

SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("store"), 2) as nodes:
        yield nodes.start()


@pytest.fixture(scope="module")
def client(nodes):
    with nodes.connect() as client:
        yield client


@pytest.fixture(scope="module")
def channel(nodes, client):
    with open_channel(nodes, 0) as channel:
        yield channel


@pytest.fixture
def store(channel):
    return StoreStub(channel)


@pytest.fixture
def key(ns):
    return lambda index, **more: pb.Key(namespace=ns, index=index, **more)


def refusal(call, request, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(request, **options)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize(
    ("message", "value"),
    [
        ({}, None),
        ({"integer": -(2**63)}, -(2**63)),
        ({"integer": 0}, 0),
        ({"real": 1.0}, 1.0),
        ({"boolean": False}, False),
        ({"text": "é" * 999}, "é" * 999),
        ({"data": b"\0" * 10**6}, b"\0" * 10**6),
        ({"list": {"items": [{"integer": 1}, {}, {"list": {}}]}}, [1, None, []]),
        ({"array": {"dtype": "int8", "shape": [2, 1], "integers": [1, 2]}}, np.int8([[1], [2]])),
        ({"array": {"dtype": "float32", "shape": [1], "reals": [0.5]}}, np.float32([0.5])),
        ({"array": {"dtype": "int64", "shape": [0, 3]}}, np.empty((0, 3), np.int64)),
        ({"array": {"dtype": ">u8", "shape": [1], "data": b"\0" * 7 + b"\1"}}, np.ones(1, ">u8")),
        ({"array": {"dtype": "bool", "shape": [2], "data": b"\1\0"}}, np.array([True, False])),
    ],
    ids=lambda case: type(case).__name__,
)
def test_values_are_the_same_to_python_and_to_the_api(store, client, ns, key, message, value):
    store.Put(pb.PutRequest(key=key(1), value=message))
    fetched = client.fetch((ns, 1, 0))
    assert type(fetched) is type(value)
    np.testing.assert_equal(fetched, value)
    assert getattr(fetched, "dtype", None) == getattr(value, "dtype", None)
    client.put((ns, 3, 0), value)
    client.flush()
    assert store.Fetch(pb.FetchRequest(key=key(3))).value == pb.Value(**message)


def test_keys_take_numbers_or_texts_and_go_home_unless_placed(store, client, ns):
    spelled = pb.Key(namespace_number=-5, index_text=ns, version_text="v")
    placed = store.Put(pb.PutRequest(key=spelled, value={"integer": 1})).key
    spelled.pe = client.home((-5, ns, "v"))
    assert placed == spelled
    store.Put(pb.PutRequest(key={"namespace": ns, "pe": 1}, value={"integer": 2}))
    assert client.fetch([(-5, ns, "v"), herds.Ref((ns, 0, 0), 1)]) == [1, 2]


def test_transforms_are_lazy_and_inspected(store, client, ns, key):
    store.Register(pb.RegisterRequest(name="divmod", import_path="numpy:divmod"))
    store.Put(pb.PutRequest(key=key(1), value={"array": {"integers": [7, 9]}}))
    request = pb.TransformRequest(
        outputs=[key(2), key(3)], name="divmod", inputs=[key(1)], args=[{"integer": 4}], replicas=2
    )
    assert list(store.Transform(request).outputs) == [
        key(2, version=0, pe=0),
        key(3, version=0, pe=1),
    ]
    info = store.Inspect(pb.InspectRequest(key=key(2)))
    assert (info.state, info.kernel) == (pb.KEY_STATE_LAZY, "divmod")
    assert list(info.inputs) == [pb.Input(key=key(1, version=0, pe=1))]
    assert store.Fetch(pb.FetchRequest(key=key(3))).value.array.integers == [3, 1]
    raw = store.Fetch(pb.FetchRequest(key=key(2), raw_arrays=True)).value.array
    assert np.frombuffer(raw.data, raw.dtype).tolist() == [1, 2]
    assert store.Inspect(pb.InspectRequest(key=key(2))).state == pb.KEY_STATE_STORED
    assert store.Inspect(pb.InspectRequest(key=key(9))).state == pb.KEY_STATE_UNDEFINED


def test_a_range_among_the_inputs_is_inspected_as_one(store, client, ns, key):
    source = client.put(herds.KeyRange(ns, range(10, 20)), np.arange(10))
    client.concat((ns, 0, 0), source)
    client.flush()
    inputs = store.Inspect(pb.InspectRequest(key=key(0))).inputs
    assert [(i.key.index, i.count, i.step) for i in inputs] == [(10, 5, 2), (11, 5, 2)]


def test_names_are_shared_with_python(store, client, ns, key):
    source = "import numpy as np\nOFFSET = 1\ndef total(x):\n    return np.sum(x) + OFFSET"
    store.Register(pb.RegisterRequest(name="total", source=source))
    client.transform((ns, 1, 0), "total", args=[[1, 2]])
    client.register(lambda x: x > 100, name="is large")
    client.register(lambda x: 2 * x, name="double")
    client.flush()
    for index, check in [(2, ""), (4, "is large")]:
        store.Transform(
            pb.TransformRequest(
                outputs=[key(index)], name="double", inputs=[key(1)], validate=check
            )
        )
    assert store.Fetch(pb.FetchRequest(key=key(2))).value == pb.Value(integer=8)
    assert refusal(store.Fetch, pb.FetchRequest(key=key(4)))[1].startswith("ValidationFailed: ")


def array(**fields):
    return pb.PutRequest(key={"namespace": "bad"}, value={"array": fields})


@pytest.mark.parametrize(
    ("call", "request_", "cause"),
    [
        ("Put", pb.PutRequest(value={}), "no key"),
        ("Put", pb.PutRequest(key={}), "no value"),
        ("Put", pb.PutRequest(key={"pe": 2}, value={}), "PE 2 is out of range"),
        ("Put", pb.PutRequest(key={"namespace": "n" * 2000}, value={}), "2,000 characters"),
        ("Put", array(dtype="object", data=b"\1" * 8), "not 'object'"),
        ("Put", array(dtype="integer32"), "not a NumPy dtype"),
        ("Put", array(data=b"\1" * 8), "needs a dtype"),
        ("Put", array(dtype="int32", data=b"\1" * 5), "multiple of element size"),
        ("Put", array(integers=[1], reals=[1]), "only one of"),
        ("Put", array(integers=[1, 2, 3], shape=[2, 2]), "cannot reshape"),
        ("Put", array(integers=[1], shape=[2**63]), "dimension"),
        ("Put", array(dtype="uint8", integers=[256]), "256 does not fit"),
        ("Put", array(dtype="uint64", integers=[-1]), "-1 does not fit"),
        ("Put", array(dtype="int32", reals=[1.5]), "1.5 does not fit"),
        ("Put", array(dtype="float32", reals=[1e300]), "does not fit"),
        ("Register", pb.RegisterRequest(name="f"), "import_path or source"),
        ("Register", pb.RegisterRequest(name="f", import_path="nopackage:f"), "'nopackage'"),
        ("Register", pb.RegisterRequest(name="f", import_path="math:pi"), "not float"),
        ("Register", pb.RegisterRequest(name="f", source="def f(:"), "SyntaxError"),
        ("Register", pb.RegisterRequest(name="f", source="raise SystemExit"), "SystemExit"),
        ("Register", pb.RegisterRequest(name="f", source="def g(): 1"), "function called 'f'"),
        ("Transform", pb.TransformRequest(name="f"), "one or more different keys"),
        ("Transform", pb.TransformRequest(outputs=[{}]), "name of a registered function"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_malformed_request_names_its_cause(store, call, request_, cause):
    code, text = refusal(getattr(store, call), request_)
    assert code == StatusCode.INVALID_ARGUMENT
    assert cause in text


def test_errors_have_statuses_and_fit_in_them(store, client, ns, key):
    def fail():
        raise ValueError("start " + "€\n" * 50_000 + " end")

    client.transform((ns, 1, 0), fail)
    client.transform((ns, 2, 0), abs, [(ns, 2, 0)])
    client.put((ns, 3, 0), {"a": 1})
    client.transform((ns, 4, 0), np.zeros, args=[9 << 20])
    client.flush()
    for index, status, parts in [
        (0, StatusCode.NOT_FOUND, ["MissingKey: "]),
        (1, StatusCode.FAILED_PRECONDITION, ["TransformError: ", "ValueError: start", " end"]),
        (2, StatusCode.FAILED_PRECONDITION, ["CycleError: "]),
        (3, StatusCode.FAILED_PRECONDITION, ["holds a dict", "from Python"]),
        (4, StatusCode.RESOURCE_EXHAUSTED, ["75,497,472 bytes", "from Python"]),
    ]:
        code, text = refusal(store.Fetch, pb.FetchRequest(key=key(index)))
        assert code == status
        assert all(part in text for part in [f"('{ns}', {index}, 0) on PE", *parts]), text
    unknown = pb.TransformRequest(outputs=[key(5)], name="unknown")
    assert refusal(store.Transform, unknown)[0] == StatusCode.NOT_FOUND


def test_each_caller_hears_only_its_own_refusal(store, key):
    for index in (0, 1):
        store.Put(pb.PutRequest(key=key(index), value={"integer": 0}))

    def put(turn):
        request = pb.PutRequest(key=key(turn % 2), value={"integer": turn % 3})
        if turn % 3 == 2:  # Goes away without listening.
            store.Put.future(request, timeout=0.002).exception()
            return None
        return store.Put.future(request).code()

    with ThreadPoolExecutor(8) as pool:
        codes = list(pool.map(put, range(150)))
    assert codes == [StatusCode.OK, StatusCode.ALREADY_EXISTS, None] * 50


def test_a_cancel_or_a_deadline_withdraws_the_work(store, client, ns, key):
    tip = client.transform((ns, 1, 0), abs, [(ns, 0, 0)])
    client.flush()
    request = pb.FetchRequest(key=key(1), wait=True)
    waiter = store.Fetch.future(request)
    eventually(lambda: client.inspect(tip).state == "waiting")
    waiter.cancel()
    eventually(lambda: client.inspect(tip).state == "lazy")
    assert refusal(store.Fetch, request, timeout=0.2)[0] == StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: client.inspect(tip).state == "lazy")
    waiter = store.Fetch.future(request)
    store.Put(pb.PutRequest(key=key(0), value={"integer": -1}))
    assert waiter.result().value.integer == 1


def test_a_cancel_ends_source_that_never_finishes_loading(store, tmp_path):
    started, ended = Tally(tmp_path / "started"), Tally(tmp_path / "ended")
    source = (
        f"try:\n  print(file=open({started.path!r}, 'a'), flush=True)\n  while True: pass\n"
        f"finally:\n  print(file=open({ended.path!r}, 'a'), flush=True)"
    )
    call = store.Register.future(pb.RegisterRequest(name="f", source=source))
    started.wait()
    call.cancel()
    ended.wait()
    assert ended.count == 1


def test_calls_past_the_limit_are_refused(store, key):
    request = pb.FetchRequest(key=key(0), wait=True)
    waiters = [store.Fetch.future(request) for _ in range(CALLS_MAX + 1)]
    eventually(lambda: any(waiter.done() for waiter in waiters))
    assert next(w for w in waiters if w.done()).code() == StatusCode.RESOURCE_EXHAUSTED
    for waiter in waiters:
        waiter.cancel()
    eventually(lambda: store.Inspect.future(pb.InspectRequest(key={})).code() == StatusCode.OK)


def test_health_and_reads_answer_while_a_kernel_runs(channel, store, client, ns, key, tmp_path):
    check = health_pb2_grpc.HealthStub(channel).Check
    client.put((ns, 2, 0), "ready")
    with Gate(tmp_path) as gate:
        client.transform((ns, 0, 0), gate.hold)
        client.flush()
        waiter = store.Fetch.future(pb.FetchRequest(key=key(0)))
        gate.arrivals.wait()
        for service in ("", "herds.v1.Store"):
            assert check(health_pb2.HealthCheckRequest(service=service)).status == SERVING
        assert store.Inspect(pb.InspectRequest(key=key(0))).state == pb.KEY_STATE_SCHEDULED
        assert store.Fetch(pb.FetchRequest(key=key(2))).value.text == "ready"
    assert MessageToDict(waiter.result())["value"] == {}


def test_a_node_serves_only_once_it_has_recovered(tmp_path):
    with Nodes(tmp_path, 2) as nodes:
        nodes.start(0)  # It must compare journals with rank 1.
        eventually(nodes.credentials.exists)
        with open_channel(nodes, 0) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch
            reports = watch(health_pb2.HealthCheckRequest(), wait_for_ready=True)
            assert next(reports).status == health_pb2.HealthCheckResponse.NOT_SERVING
            early = StoreStub(channel).Put.future(pb.PutRequest(key={}, value={}))
            nodes.start(1)
            assert next(reports).status == SERVING
            assert early.code() == StatusCode.OK
            waiter = StoreStub(channel).Fetch.future(pb.FetchRequest(key={"index": 1}, wait=True))
            assert nodes.terminate(0) == [0]
            assert waiter.code() != StatusCode.OK
        assert "Traceback" not in nodes.log(0)


def test_reflection_describes_the_store(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"herds.v1.Store", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("herds.v1.Store").service
    assert [m.name for m in service.method] == ["Put", "Register", "Transform", "Fetch", "Inspect"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_adds_vectors_with_the_credentials_and_not_without(nodes, client, ns):
    pem = nodes.credentials

    def grpcurl(method, request, identity=("-cert", pem, "-key", pem)):
        options = ["-cacert", pem, *identity, "-servername", "herds", "-connect-timeout", "5"]
        command = ["grpcurl", *options, "-d", json.dumps(request), nodes.addresses[1], method]
        return json.loads(subprocess.check_output(command, stderr=subprocess.PIPE))

    a, b, total = ({"namespace": ns, "index": index} for index in range(3))
    assert grpcurl("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    grpcurl("herds.v1.Store/Put", {"key": a, "value": {"array": {"reals": [1, 2]}}})
    grpcurl("herds.v1.Store/Put", {"key": b, "value": {"integer": 10}})
    grpcurl("herds.v1.Store/Register", {"name": "add", "import_path": "numpy:add"})
    grpcurl("herds.v1.Store/Transform", {"outputs": [total], "name": "add", "inputs": [a, b]})
    assert grpcurl("herds.v1.Store/Inspect", {"key": total})["state"] == "KEY_STATE_LAZY"
    value = grpcurl("herds.v1.Store/Fetch", {"key": total})["value"]
    assert value == {"array": {"dtype": "float64", "shape": ["2"], "reals": [11, 12]}}
    with pytest.raises(subprocess.CalledProcessError):
        grpcurl("herds.v1.Store/Fetch", {"key": total}, identity=())
