// The state of a simulated launch. An instruction runs on up to 32 lanes at once.
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;

// encoding.py mirrors these.
enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT, TF32 };
enum Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };
enum Rounding { NEAREST, TO_ZERO, DOWN, UP, AWAY };
enum Flag {
    FTZ = 1, SAT = 2, RELU = 4, KEEP_NAN = 8, PAIR = 16, VOLATILE = 32, TRANS = 64, CARRY_IN = 128, CARRY_OUT = 256
};
enum Register {
    SINK, CARRY, TID, NTID = TID + 3, CTAID = NTID + 3, NCTAID = CTAID + 3, LANEID = NCTAID + 3, WARPID, CONSTANTS
};

// The driver's statuses.
enum Status {
    ILLEGAL_ADDRESS = 700, TIMEOUT = 702, ASSERT = 710, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716, FAILED = 719
};

#define POISON 0xff  // NaN in every float type
#define ALL_LANES 0xffffffffu
#define WINDOW(space) ((u64)(space) << 56)  // where a state space lies among generic addresses

typedef struct { u8 kind, bits; } Type;
typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Operation(Warp *w, Instruction *i, u32 lanes);

struct Instruction {
    Operation *run;
    u64 executed, conflicts;
    i64 offset;        // of an address, or a branch's target
    u32 guard;         // a predicate register, or SINK for none
    u32 members;       // the register that names the lanes which must arrive together, or SINK
    u32 operands[14];  // registers, destinations first; a literal has a register too
    uint16_t flags;
    Type type, source;
    u8 negated, rounding, space, address_bits, count, mode;
};

typedef struct { u64 start, size; u8 *data; } Region;

// launch.py mirrors this.
typedef struct {
    Instruction *code;
    u64 *constants;
    Region *regions;  // global memory, in order of address
    u8 *parameters;
    u64 constant_count, register_count, region_count, parameter_bytes, shared_bytes, local_bytes;
    u64 race_granule;  // the narrowest access to shared memory, or 0 to look for no races
    u64 reverse, branch_limit;
    u32 grid[3], block[3];
    u32 fault_at;
    char fault[400];
} Launch;

typedef struct { u32 address, size, group; u8 data[16]; } Copy;
typedef struct { Copy *pending; u32 count, capacity, committed; } Copies;
typedef struct { u32 thread, time; } Stamp;
typedef struct { Stamp write, read; } History;

typedef struct {
    Launch *launch;
    Region *recent;
    u8 *shared;
    History *history;
    u32 time, synchronised;  // time passes at each synchronisation of a warp or of the block
    u64 branches;
    bool progressed;  // whether an mbarrier has changed since the warps last took their turns
    jmp_buf escape;
} Block;

struct Warp {
    u64 (*registers)[32];
    Block *block;
    Instruction *current;
    u8 *local;
    u32 index, synchronised, pc[32];
    u32 live, running, at_barrier, parked;  // sets of lanes; parked ones wait for the rest of a member mask
    u32 asleep;                             // these wait for an mbarrier
    Copies copies[32];
};

#define OPERATION(name) void op_##name(Warp *w, Instruction *i, u32 lanes)
#define R(n) (w->registers[i->operands[n]])
#define EVERY(l) for (int l = 0; l < 32; l++)
#define EACH(l, lanes) for (u32 rest_ = (lanes), l; rest_ && (l = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

_Noreturn void fault(Warp *w, int lane, enum Status status, const char *format, ...);
void sleep_lanes(Warp *w, Instruction *i, u32 lanes);
u8 *locate(Warp *w, int lane, enum Space space, u64 address, u32 size, const char *verb);
void load_matrix_rows(Warp *w, Instruction *i, u8 *rows[32]);
void decode(double out[32], const u64 in[32], Type type, int shift, int flags);
void encode(u64 out[32], double in[32], Type type, int rounding, int flags);

static inline u64 ones(u64 bits) { return bits >= 64 ? ~0ull : (1ull << bits) - 1; }
static inline u64 sign_bit(Type type) { return (u64)(type.kind == SIGNED) << (type.bits - 1); }

// A register's upper bits mean nothing: every reader cuts it to the instruction's type, and extends that.
static inline u64 extend(u64 x, Type type) { return ((x & ones(type.bits)) ^ sign_bit(type)) - sign_bit(type); }

static inline void commit(u64 *to, const u64 *from, u32 lanes) {
    if (lanes == ALL_LANES) memcpy(to, from, 32 * sizeof *to);
    else EACH(l, lanes) to[l] = from[l];
}

static inline u32 true_lanes(const u64 *predicate) {
    u64 lanes = 0;
    for (u64 l = 0; l < 32; l++) lanes |= (predicate[l] & 1) << l;
    return lanes;
}
