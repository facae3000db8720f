"""Control flow, memory spaces, and threads that work together, in either order of threads."""

import numpy as np
import pytest

from tests.cuda_rig import bare, gpu

SOURCE = r"""
#define ALL 0xffffffffu
__device__ int primes[5] = {2, 3, 5, 7, 11};
__constant__ float weights[2] = {0.5f, -4.f};
struct Pair { char tag; double value; };

__noinline__ __device__ Pair halve(Pair p, int *counter) { ++*counter; return {char(p.tag + 1), p.value / 2}; }

KERNEL calls(double *out) {
    __shared__ int counts[40];
    int t = threadIdx.x, mine = 0;
    counts[t] = 0;
    Pair p = {1, 64. * t};
    for (int n = 0; n < t % 4; n++) p = halve(p, n % 2 ? &mine : &counts[t]);
    out[t] = p.value + p.tag + 100 * mine + 1000 * counts[t];
}

KERNEL tables(int *order, float *out) {
    int t = threadIdx.x, own[16];
    for (int n = 0; n < 16; n++) own[order[n]] = n * t;
    out[t] = own[t % 16] + primes[t % 5] * weights[t % 2];
}

KERNEL collatz(int *out) {
    int steps = 0;
    for (int x = threadIdx.x + 1; x != 1; steps++) x = x % 2 ? 3 * x + 1 : x / 2;
    out[threadIdx.x] = __reduce_max_sync(ALL, steps) * 1000 + steps;
}

KERNEL positions(int *out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, lane;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 100 * block + lane;
}

KERNEL rarities(int *out) {
    __shared__ int own;
    int t = threadIdx.x, *volatile somewhere = t % 2 ? &own : out;
    asm("{ table: .branchtargets first, second, third; brx.idx %1, table;"
        "first: mov.u32 %0, 5; bra end; second: mov.u32 %0, 6; bra end; third: mov.u32 %0, 7; end: }"
        : "=r"(out[t]) : "r"(t % 3));
    __threadfence();
    out[32 + t] = __isShared(somewhere) + 2 * __isGlobal(somewhere);
    out[64 + t] = __activemask() >> t & 1;
}

KERNEL shuffles(int *out) {
    int t = threadIdx.x;
    out[t] = __shfl_up_sync(ALL, t, 3, 8);
    out[32 + t] = __shfl_down_sync(ALL, t, 3, 16);
    out[64 + t] = __shfl_xor_sync(ALL, t, 9, 8);
    out[96 + t] = __shfl_sync(ALL, t, 13, 4);
    out[128 + t] = t % 2 ? __shfl_sync(0xaaaaaaaa, t, 7) : __ballot_sync(0x55555555, t < 5);
    out[160 + t] = __any_sync(ALL, t == 9) + 2 * __all_sync(ALL, t < 31) + 4 * __all_sync(ALL, t < 32);
}

KERNEL barriers(int *out) {
    __shared__ char fixed[5];
    extern __shared__ int4 dynamic[];
    int t = threadIdx.x;
    if (t < 5) fixed[t] = t;
    dynamic[t] = make_int4(t, 2 * t, 0, 0);
    int count = __syncthreads_count(t % 3 == 0), any = __syncthreads_or(t == 40), all = __syncthreads_and(t != 40);
    int4 other = dynamic[blockDim.x - 1 - t];
    out[t] = other.x + other.y + fixed[t % 5] + 1000 * (count + 100 * any + 200 * all);
}

KERNEL atomics(int *ints, float *real, unsigned long long *wide) {
    __shared__ int total;
    int t = threadIdx.x;
    if (t == 0) total = 0;
    __syncthreads();
    atomicAdd(&total, t);
    __syncthreads();
    if (t == 0) atomicAdd(ints, total);
    atomicMin(ints + 1, 20 - t), atomicMax(ints + 2, t - 20), atomicOr(ints + 3, 1 << t % 7);
    atomicInc((unsigned *)ints + 4, 6);
    for (int old = ints[5], seen; (seen = atomicCAS(ints + 5, old, old + 2)) != old;) old = seen;
    atomicAdd(real, 0.25f), atomicAdd(wide, 1ull << 33);
}

KERNEL prints() { printf("%d|%5.2f|%s|%lld|%c|100%%\n", -3, 2.5, "text", 1ll << 40, 'x'); }

KERNEL pipeline(int4 *in, int4 *out, int bytes) {
    __shared__ int4 stage[2][32];
    int t = threadIdx.x;
    for (int n = 0; n < 2; n++)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;"
            :: "r"((unsigned)__cvta_generic_to_shared(&stage[n][t])), "l"(in + t), "r"(n ? bytes : 16) : "memory");
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    out[t] = stage[0][t];
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    out[32 + t] = stage[1][t];
}

// One m16n8k16 product as two of m16n8k8, whose fragments come from ldmatrix.x2 and .x1.trans.
KERNEL halves_of_k(short *a, short *b, float *out) {
    __shared__ __align__(16) short left[16][16], right[16][8];
    int t = threadIdx.x;
    for (int n = t; n < 256; n += 32) left[n / 16][n % 16] = a[n];
    for (int n = t; n < 128; n += 32) right[n / 8][n % 8] = b[n];
    __syncwarp();
    float c[4] = {};
    for (int k = 0; k < 16; k += 8) {
        unsigned a0, a1, b0;
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.b16 {%0, %1}, [%2];"
            : "=r"(a0), "=r"(a1) : "l"(&left[t % 16][k]) : "memory");
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.b16 {%0}, [%1];"
            : "=r"(b0) : "l"(right[k + t % 8]) : "memory");
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b0));
    }
    for (int n = 0; n < 4; n++) out[n / 2 * 64 + 2 * t + n % 2] = c[n];
}
"""


@pytest.fixture(params=[False, True], ids=["forwards", "reversed"])
def run(request):
    with gpu.configured(reverse=request.param):
        yield lambda *arguments, **options: bare.run(bare.load(SOURCE), *arguments, **options)


def test_calls_pass_structures_and_generic_pointers(run):
    t = np.arange(40)
    expected = 64 * t / 2 ** (t % 4) + 1 + t % 4 + 100 * (t % 4 // 2) + 1000 * ((t % 4 + 1) // 2)
    np.testing.assert_array_equal(run("calls", np.zeros(40), block=40)[0], expected)


def test_local_arrays_and_module_variables(run):
    t, order = np.arange(50), np.random.permutation(16).astype(np.int32)
    expected = np.argsort(order)[t % 16] * t + np.array([2, 3, 5, 7, 11])[t % 5] * np.array([0.5, -4])[t % 2]
    np.testing.assert_array_equal(run("tables", order, np.zeros(50, np.float32), block=50)[1], expected)


def test_lanes_meet_again_after_loops_of_different_lengths(run):
    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    expected = np.reshape([steps(x + 1) for x in range(64)], (2, 32))
    (out,) = run("collatz", np.zeros((2, 32), np.int32), block=64)
    np.testing.assert_array_equal(out, expected + 1000 * expected.max(1, keepdims=True))


def test_positions_in_three_dimensions(run):
    (out,) = run("positions", np.zeros((24, 60), np.int32), grid=(2, 3, 4), block=(5, 4, 3))
    np.testing.assert_array_equal(out, 100 * np.arange(24)[:, None] + np.arange(60) % 32)


def test_jump_tables_and_questions_about_the_thread(run):
    t = np.arange(32)
    (out,) = run("rarities", np.zeros((3, 32), np.int32), block=32)
    np.testing.assert_array_equal(out, [5 + t % 3, 2 - t % 2, np.ones(32)])


def test_shuffles_and_votes(run):
    t = np.arange(32)
    expected = [
        np.where(t % 8 >= 3, t - 3, t),
        np.where(t % 16 < 13, t + 3, t),
        np.where(t & 8, t ^ 9, t),  # a butterfly may read from an earlier segment, but not from a later one
        t // 4 * 4 + 1,
        np.where(t % 2, 7, 0b10101),
        np.full(32, 5),
    ]
    np.testing.assert_array_equal(run("shuffles", np.zeros((6, 32), np.int32), block=32)[0], expected)


def test_barriers_and_both_kinds_of_shared_memory(run):
    t = np.arange(70)
    (out,) = run("barriers", np.zeros(70, np.int32), block=70, shared=70 * 16)
    np.testing.assert_array_equal(out, 3 * (69 - t) + t % 5 + 124_000)


def test_atomics(run):
    ints, real, wide = run("atomics", np.zeros(6, np.int32), np.float32([1]), np.uint64([1]), grid=2, block=50)
    assert (ints.tolist(), real[0], wide[0]) == ([49 * 50, -29, 29, 127, 100 % 7, 200], 26, 1 + (100 << 33))


def test_printf(run, capfd):
    run("prints")
    bare.cu.CtxSynchronize()
    assert capfd.readouterr().out == "-3| 2.50|text|1099511627776|x|100%\n"


@pytest.mark.parametrize("size", [0, 4, 16])
def test_an_asynchronous_copy_fills_with_zeros_what_it_does_not_read(run, size):
    x = np.arange(1, 129, dtype=np.int32).reshape(32, 4)
    out = run("pipeline", x, np.zeros((2, 32, 4), np.int32), np.int32(size), block=32)[1]
    np.testing.assert_array_equal(out, [x, x * (np.arange(4) < size // 4)])


def test_mma_of_depth_8(run):
    a, b = (np.random.randint(-9, 9, shape).astype(np.float16) for shape in [(16, 16), (16, 8)])
    np.testing.assert_array_equal(run("halves_of_k", a, b, np.zeros((16, 8), np.float32), block=32)[2], a @ b)
