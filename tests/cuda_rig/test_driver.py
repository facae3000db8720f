"""Each mistake that a host program can make with the driver is planted, and must be caught."""

import contextlib
import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

from tests.cuda_rig import bare, gpu
from tests.cuda_rig.bare import StatusError, cu
from tests.support.processes import Sandbox

pytestmark = pytest.mark.skipif(not gpu.simulated, reason="on hardware many of these go unseen")

SOURCE = """
KERNEL add(int *to, int *from, int n) { *to = *from + n; }
KERNEL nothing() {}
KERNEL __launch_bounds__(64) bounded() {}
KERNEL with_static(int *x) { __shared__ int s[256]; s[x[0]] = 1; x[1] = s[x[2]]; }
KERNEL hungry(volatile float *x) {
    float held[100];
    for (int n = 0; n < 100; n++) held[n] = x[n];
    for (int n = 0; n < 100; n++) x[n] = held[99 - n];
}
"""
NON_BLOCKING, POISON = 1, -1
MODES, FUNCTION = driver.CUstreamCaptureMode, driver.CUfunction_attribute
GLOBAL, THREAD_LOCAL = MODES.CU_STREAM_CAPTURE_MODE_GLOBAL, MODES.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@contextlib.contextmanager
def refused(status, message=""):
    with pytest.raises(StatusError, match=f"CUDA_ERROR_{status}$"):
        yield
    assert message in gpu.last_fault()


@pytest.fixture
def module():
    return bare.load(SOURCE)


@pytest.fixture
def add(module):
    return lambda to, source, n, stream=0: bare.launch(module, "add", to, source, np.int32(n), stream=stream)


def cell(value=0):
    return bare.upload(np.int32([value]))


def read(address):
    return bare.download(address, 1)[0]


def pinned():
    address = cu.MemHostAlloc(4, 0)
    return address, ctypes.c_int32.from_address(address)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def order(first, then):
    event = cu.EventCreate(0)
    cu.EventRecord(event, first)
    cu.StreamWaitEvent(then, event, 0)


def test_a_subprocess_needs_init_and_cannot_touch_device_memory(tmp_path):
    script = """
    import ctypes, os, resource
    from cuda.bindings import driver as d
    print(d.cuDeviceGetCount()[0].name)
    d.cuInit(0)
    print(d.cuDeviceGetName(30, 0)[1].split(b"\\0")[0].decode(), flush=True)
    d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1])
    address = int(d.cuMemAlloc(4)[1])
    if not os.fork():
        print(d.cuMemAlloc(4)[0].name, flush=True)
        os._exit(0)
    os.wait()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(address, 4)
    """
    done = Sandbox(tmp_path, gpu.environment(arch="sm_90")).script(script, status=-signal.SIGSEGV)
    assert done.stdout.splitlines() == [
        "CUDA_ERROR_NOT_INITIALIZED",
        "PTX simulator (sm_90)",
        "CUDA_ERROR_NOT_INITIALIZED",
    ]


def test_a_context_is_current_on_one_thread_only(add):
    x = cell()
    for call in lambda: cu.MemAlloc(4), lambda: add(x, x, 1), lambda: cu.StreamSynchronize(0):
        with refused("INVALID_CONTEXT"):
            on_another_thread(call)


def test_devices_share_neither_modules_nor_memory(add):
    x = cell()
    with gpu.configured(devices=2):
        cu.CtxSetCurrent(cu.DevicePrimaryCtxRetain(1))
    with refused("INVALID_HANDLE", "different contexts"):
        add(x, x, 1)
    bare.launch(bare.load(SOURCE), "add", x, x, np.int32(1))
    with refused("ILLEGAL_ADDRESS"):
        cu.CtxSynchronize()


@pytest.mark.parametrize(("built", "runs", "fails"), [("sm_80", "sm_89", "sm_90"), ("sm_89", "sm_89", "sm_80")])
def test_a_cubin_runs_only_on_its_own_generation(built, runs, fails):
    image = bare.compile_cubin("__global__ void k() {}", f"-arch={built}", "-lineinfo")
    with gpu.configured(arch=runs):
        cu.ModuleLoadData(image)
    with gpu.configured(arch=fails), refused("NO_BINARY_FOR_GPU"):
        cu.ModuleLoadData(image)


def test_images_and_names_that_cannot_be_used(module):
    with refused("NOT_SUPPORTED", "-lineinfo"):
        cu.ModuleLoadData(bare.compile_cubin("__global__ void k() {}", "-arch=sm_80"))
    with refused("INVALID_IMAGE"):
        cu.ModuleLoadData(b"something else\0")
    with refused("NOT_FOUND"):
        bare.launch(module, "absent")
    with pytest.raises(RuntimeError, match="cuProfilerStart"):
        cu.ProfilerStart()


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("nothing", {"block": (32, 32)}, {"block": (32, 33)}),
        ("nothing", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ("nothing", {"grid": (1, 65535)}, {"grid": (1, 65536)}),
        ("nothing", {"grid": 1}, {"grid": 0}),
        ("nothing", {"shared": 48 << 10}, {"shared": (48 << 10) + 1}),
        ("bounded", {"block": 64}, {"block": 65}),
    ],
)
def test_launch_limits(module, name, right, wrong):
    bare.launch(module, name, **right)
    with refused("INVALID_VALUE", name):
        bare.launch(module, name, **wrong)


def test_a_block_must_fit_in_the_registers(module):
    function, x = cu.ModuleGetFunction(module, b"hungry"), bare.upload(np.zeros(100, np.float32))
    assert 100 < cu.FuncGetAttribute(FUNCTION.CU_FUNC_ATTRIBUTE_NUM_REGS, function) <= 128
    bare.launch(module, "hungry", x, block=512)
    with refused("LAUNCH_OUT_OF_RESOURCES"):
        bare.launch(module, "hungry", x, block=513)


@pytest.mark.parametrize(("arch", "kib"), [("sm_80", 163), ("sm_89", 99), ("sm_90", 227)])
def test_shared_memory_above_48_kib_needs_the_opt_in(arch, kib):
    with gpu.configured(arch=arch):
        module, x, room = bare.load(SOURCE), bare.upload(np.zeros(3, np.int32)), (kib - 1) << 10
        opt_in = cu.ModuleGetFunction(module, b"with_static"), FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with refused("INVALID_VALUE", "opts in"):
            bare.launch(module, "with_static", x, shared=48 << 10)
        with refused("INVALID_VALUE", "has room for"):
            cu.FuncSetAttribute(*opt_in, room + 1)
        cu.FuncSetAttribute(*opt_in, room)
        assert bare.run(module, "with_static", np.zeros(3, np.int32), shared=room)[0][1] == 1


def test_new_memory_is_poisoned_and_finite():
    assert np.isnan(bare.download(cu.MemAlloc(8), 4, np.float16)).all()
    with gpu.configured(memory=1 << 20), refused("OUT_OF_MEMORY"):
        cu.MemAlloc(2 << 20)


def test_copies_fills_and_frees_check_their_addresses():
    x, host = cell(), np.zeros(2, np.int32)
    cu.MemsetD16(x + 2, 0x0102, 1)
    assert read(x) == 0x01020000
    assert cu.PointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, x + 3) == 2
    for mistake in (
        lambda: cu.MemcpyDtoH(host.ctypes.data, x, 5),
        lambda: cu.MemcpyHtoD(x, x, 4),
        lambda: cu.MemcpyDtoD(host.ctypes.data, x, 4),
        lambda: cu.MemsetD8(x + 1, 0, 4),
        lambda: cu.MemsetD16(x + 1, 0, 1),
        lambda: cu.PointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host.ctypes.data),
        lambda: cu.MemFree(x + 1),
        lambda: (cu.MemFree(x), cu.MemFree(x)),
    ):
        with refused("INVALID_VALUE"):
            mistake()


def test_nothing_runs_before_a_wait(add):
    (address, value), stream, event = pinned(), cu.StreamCreate(NON_BLOCKING), cu.EventCreate(0)
    add(address, cell(1), 2, stream)
    cu.EventRecord(event, stream)
    with pytest.raises(StatusError, match="NOT_READY"):
        cu.EventQuery(event)
    cu.StreamSynchronize(0)
    assert value.value == POISON
    cu.EventQuery(event)  # polling ends
    assert value.value == 3


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_between_streams_shows(add, waits):
    x, y, producer, consumer = cell(), cell(), cu.StreamCreate(NON_BLOCKING), cu.StreamCreate(NON_BLOCKING)
    add(x, x, 1, producer)
    if waits:
        order(producer, consumer)
    add(y, x, 10, consumer)
    cu.CtxSynchronize()
    assert (read(x), read(y)) == (1, 11 if waits else 10)


@pytest.mark.parametrize(("flags", "expected"), [(0, 11), (NON_BLOCKING, 0)])
def test_the_default_stream_orders_only_blocking_streams(add, flags, expected):
    x, y = cell(), cell()
    add(x, x, 1)
    add(y, x, 10, cu.StreamCreate(flags))
    assert read(y) == expected


def test_a_copy_reads_pinned_memory_late_and_pageable_memory_at_once():
    (address, value), pageable, x, y = pinned(), np.int32([1]), cell(), cell()
    value.value = 1
    cu.MemcpyHtoDAsync(x, address, 4, 0)
    cu.MemcpyHtoDAsync(y, pageable.ctypes.data, 4, 0)
    value.value = pageable[0] = 2
    assert (read(x), read(y)) == (2, 1)


@pytest.mark.parametrize("mistake", [None, "before", "after"])
def test_stream_ordered_memory_lives_from_its_allocation_to_its_release(add, mistake):
    out, owner, user = cell(), cu.StreamCreate(NON_BLOCKING), cu.StreamCreate(NON_BLOCKING)
    x = int(cu.MemAllocFromPoolAsync(4, cu.DeviceGetDefaultMemPool(0), owner))
    if mistake != "before":
        order(owner, user)
    add(out, x, 5, user)
    if mistake != "after":
        order(user, owner)
    cu.MemFreeAsync(x, owner)
    with refused("ILLEGAL_ADDRESS") if mistake else contextlib.nullcontext():
        cu.CtxSynchronize()
        assert read(out) == POISON + 5


def test_elapsed_time_needs_finished_events_that_keep_time(add):
    x, start, end, untimed = cell(), cu.EventCreate(0), cu.EventCreate(0), cu.EventCreate(2)
    cu.EventRecord(start, 0)
    add(x, x, 1)
    cu.EventRecord(untimed, 0)
    cu.EventRecord(end, 0)
    with pytest.raises(StatusError, match="NOT_READY"):
        cu.EventElapsedTime(start, end)
    cu.EventSynchronize(end)
    assert cu.EventElapsedTime(start, end) > 0
    with refused("INVALID_HANDLE"):
        cu.EventElapsedTime(start, untimed)


def test_a_graph_runs_only_when_launched_and_keeps_addresses_not_values(add):
    x, y, main, side = cell(), cell(), cu.StreamCreate(0), cu.StreamCreate(0)
    cu.StreamBeginCapture(main, GLOBAL)
    add(x, x, 1, main)
    order(main, side)
    add(y, x, 10, side)
    order(side, main)
    graph = cu.StreamEndCapture(main)
    executable = cu.GraphInstantiate(graph, 0)
    cu.GraphDestroy(graph)
    assert read(x) == 0
    for _ in range(2):
        cu.GraphLaunch(executable, main)
    assert (read(x), read(y)) == (2, 12)
    cu.MemFree(y)
    cu.GraphLaunch(executable, main)
    with refused("ILLEGAL_ADDRESS"):
        cu.StreamSynchronize(main)


@pytest.mark.parametrize(
    ("status", "call"),
    [
        ("UNSUPPORTED", lambda stream, x, event: cu.MemAlloc(4)),
        ("UNSUPPORTED", lambda stream, x, event: cu.MemHostAlloc(4, 0)),
        ("UNSUPPORTED", lambda stream, x, event: cu.MemFree(x)),
        ("UNSUPPORTED", lambda stream, x, event: cu.StreamSynchronize(stream)),
        ("UNSUPPORTED", lambda stream, x, event: cu.StreamQuery(stream)),
        ("UNSUPPORTED", lambda stream, x, event: cu.CtxSynchronize()),
        ("UNSUPPORTED", lambda stream, x, event: cu.EventQuery(event)),
        ("IMPLICIT", lambda stream, x, event: read(x)),
        ("IMPLICIT", lambda stream, x, event: cu.MemsetD8Async(x, 0, 4, 0)),
        ("ISOLATION", lambda stream, x, event: cu.StreamWaitEvent(stream, event, 0)),
    ],
)
def test_a_call_that_capture_forbids_ends_the_capture(status, call):
    x, stream, event = cell(), cu.StreamCreate(0), cu.EventCreate(0)
    cu.EventRecord(event, 0)
    cu.StreamBeginCapture(stream, THREAD_LOCAL)
    with refused(f"STREAM_CAPTURE_{status}"):
        call(stream, x, event)
    with refused("STREAM_CAPTURE_INVALIDATED"):
        cu.StreamEndCapture(stream)
    call(stream, x, event)


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL], ids=["global", "thread-local"])
def test_only_a_global_capture_binds_other_threads(mode):
    context, stream = cu.CtxGetCurrent(), cu.StreamCreate(0)
    cu.StreamBeginCapture(stream, mode)
    with refused("STREAM_CAPTURE_UNSUPPORTED") if mode == GLOBAL else contextlib.nullcontext():
        on_another_thread(lambda: (cu.CtxSetCurrent(context), cu.MemAlloc(4)))
        cu.StreamEndCapture(stream)


def test_a_capture_must_be_of_a_stream_of_its_own_and_end_joined(add):
    x, main, side = cell(), cu.StreamCreate(0), cu.StreamCreate(0)
    with refused("STREAM_CAPTURE_UNSUPPORTED"):
        cu.StreamBeginCapture(0, GLOBAL)
    cu.StreamBeginCapture(main, GLOBAL)
    order(main, side)
    add(x, x, 1, side)
    with refused("STREAM_CAPTURE_UNJOINED"):
        cu.StreamEndCapture(main)


def test_errors_have_names():
    assert cu.GetErrorName(driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS) == b"CUDA_ERROR_ILLEGAL_ADDRESS"
    assert cu.GetErrorString(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY) == b"out of memory"
