/* The functions of export.h. All that is particular to a model is in the generated tables.h:
 *
 *     evaluate()      from the input shapes to `values`: every size, condition and slot that the plan has
 *     the tables      what each value is for, as positions in `values`
 *
 * This file is compiled for the plainest processor of its kind, so that it can say when the kernels cannot run.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include "export.h"
#pragma GCC visibility pop
#include "scalar.h"

#define ALIGNMENT 64
#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_THREADS 1024
#define MAX_BYTES (INT64_C(1) << 62)
#define KEPT_WORKSPACES 64

void hidet_start(int64_t cores);
int64_t hidet_run(const int64_t *plan, int64_t steps, void *const *buffers, const int64_t *sizes, double *seconds);

typedef struct {
    hidet_spec spec;
    int sizes[HIDET_MAX_RANK];
} port;

typedef struct {
    int value;
    const char *text;
} labelled;

/* A weights file begins with this, and has each weight at a multiple of ALIGNMENT. */
typedef struct {
    char magic[8];
    uint64_t version, bytes, checksum;
    unsigned char layout[32];
} weights_header;

/* Sizes must not wrap. These are for `evaluate`, which has the flag. */
#define CHECKED(op, a, b) ({ int64_t exact; wrapped |= __builtin_##op##_overflow(a, b, &exact); exact; })

#if defined(__x86_64__)
#include <cpuid.h>
/* Not every compiler that can build for it can test for it. */
static inline bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "tables.h"

enum { INPUTS = MODEL_num_inputs, OUTPUTS = MODEL_num_outputs };

/* Errors */

static _Thread_local char message[1024];

__attribute__((format(printf, 2, 3))) static hidet_status refuse(hidet_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

static hidet_status with_sizes(hidet_status status, const int64_t *values) {
    for (int i = 1; i < SYMBOLS; i++) {
        size_t used = strlen(message);
        snprintf(message + used, sizeof message - used, "%s %s = %" PRId64, i == 1 ? ", with" : " and",
                 symbols[i].text, values[symbols[i].value]);
    }
    return status;
}

const char *MODEL_error(void) { return message; }

/* Shapes */

const hidet_spec *MODEL_input(int position) {
    return position >= 0 && position < INPUTS ? &ports[position].spec : NULL;
}

const hidet_spec *MODEL_output(int position) {
    return position >= 0 && position < OUTPUTS ? &ports[INPUTS + position].spec : NULL;
}

/* Fills `values`, and `bytes` for the inputs and then the outputs. */
static hidet_status bind(const hidet_tensor *inputs, const hidet_tensor *outputs, int64_t threads, int64_t *values,
                         size_t *bytes) {
    if ((INPUTS && !inputs) || (OUTPUTS && !outputs)) return refuse(HIDET_BAD_ARGUMENT, "inputs or outputs is NULL");
    for (int i = 0; i < INPUTS; i++) {
        const hidet_spec *spec = &ports[i].spec;
        if (inputs[i].dtype != spec->dtype)
            return refuse(HIDET_BAD_ARGUMENT, "the input '%s' must have dtype %s", spec->name, dtype_names[i]);
        if (inputs[i].rank != spec->rank)
            return refuse(HIDET_BAD_ARGUMENT, "the input '%s' has rank %d, expected %d", spec->name, inputs[i].rank,
                          spec->rank);
        for (int axis = 0; axis < spec->rank; axis++)
            if (inputs[i].shape[axis] < 0)
                return refuse(HIDET_BAD_ARGUMENT, "the input '%s' has a negative size on axis %d", spec->name, axis);
    }
    bool wrapped = evaluate(inputs, threads, values);
    for (int i = 0; i < INPUTS && !wrapped; i++)
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            int64_t given = inputs[i].shape[axis], expected = values[ports[i].sizes[axis]];
            if (given == expected) continue;
            refuse(HIDET_BAD_ARGUMENT, "the input '%s' has size %" PRId64 " on axis %d, expected %" PRId64,
                   ports[i].spec.name, given, axis, expected);
            return with_sizes(HIDET_BAD_ARGUMENT, values);
        }
    for (int i = 0; i < GUARDS && !wrapped; i++)
        if (!values[guards[i].value]) return with_sizes(refuse(HIDET_BAD_ARGUMENT, "%s", guards[i].text), values);
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        int64_t total = ports[i].spec.element_bytes;
        for (int axis = 0; axis < ports[i].spec.rank; axis++) total = CHECKED(mul, total, values[ports[i].sizes[axis]]);
        wrapped |= total >= MAX_BYTES;
        bytes[i] = total;
    }
    return wrapped ? refuse(HIDET_BAD_ARGUMENT, "these input shapes need more bytes than can be addressed") : HIDET_OK;
}

static void describe(hidet_tensor *outputs, const int64_t *values) {
    for (int i = 0; i < OUTPUTS; i++) {
        const port *declared = &ports[INPUTS + i];
        outputs[i].dtype = declared->spec.dtype, outputs[i].rank = declared->spec.rank;
        for (int axis = 0; axis < declared->spec.rank; axis++) outputs[i].shape[axis] = values[declared->sizes[axis]];
    }
}

hidet_status MODEL_shapes(const hidet_tensor *inputs, hidet_tensor *outputs) {
    int64_t values[VALUES];
    size_t bytes[INPUTS + OUTPUTS + 1];
    hidet_status status = bind(inputs, outputs, 1, values, bytes);
    if (status) return status;
    describe(outputs, values);
    for (int i = 0; i < OUTPUTS; i++) outputs[i].bytes = bytes[INPUTS + i];
    return HIDET_OK;
}

/* Opening and closing */

/* A mapping that begins with this record. Each call in flight has its own. */
typedef struct {
    size_t mapped, room;
    char *start;
} workspace;

/* Workspaces change hands by atomic exchange, so there is no lock for a fork to leave held. */
struct MODEL_handle {
    const char *weights;
    int64_t threads;
    _Atomic(workspace *) idle[KEPT_WORKSPACES];
};

static int64_t cores;

static void start_pool(void) {
    cpu_set_t allowed;
    cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re"); /* a container's quota */
    long quota, period;
    if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && period > 0 && quota / period < cores)
        cores = quota / period;
    if (limit) fclose(limit);
    cores = cores < 1 ? 1 : cores > MAX_THREADS ? MAX_THREADS : cores;
    hidet_start(cores);
}

/* Odd multipliers: no change to one word, and no exchange of two neighbours, leaves it as it was. */
static uint64_t checksum(const uint64_t *words, size_t count) {
    uint64_t sum = 0;
    for (size_t i = sizeof(weights_header) / sizeof *words; i < count; i++) sum += words[i] * (2 * i + 1);
    return sum;
}

static hidet_status map_weights(int file, const char *path, const char **weights) {
    weights_header header;
    struct stat about;
    if (fstat(file, &about) || pread(file, &header, sizeof header, 0) != sizeof header ||
        memcmp(header.magic, "HIDETWTS", 8))
        return refuse(HIDET_BAD_WEIGHTS, "%s is not a file of exported weights", path);
    if (header.version != WEIGHTS_VERSION || header.bytes != WEIGHTS_BYTES ||
        memcmp(header.layout, layout, sizeof layout))
        return refuse(HIDET_BAD_WEIGHTS, "%s was exported for another library", path);
    if ((uint64_t)about.st_size != header.bytes)
        return refuse(HIDET_BAD_WEIGHTS, "%s is damaged: it has %jd bytes of %" PRIu64, path, (intmax_t)about.st_size,
                      header.bytes);
    void *pages = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_SHARED, file, 0);
    if (pages == MAP_FAILED)
        return refuse(errno == ENOMEM ? HIDET_OUT_OF_MEMORY : HIDET_BAD_WEIGHTS, "cannot map %s: %m", path);
    madvise(pages, WEIGHTS_BYTES, MADV_HUGEPAGE);
    if (checksum(pages, WEIGHTS_BYTES / sizeof(uint64_t)) != header.checksum) {
        munmap(pages, WEIGHTS_BYTES);
        return refuse(HIDET_BAD_WEIGHTS, "%s is damaged: it does not match its checksum", path);
    }
    *weights = pages;
    return HIDET_OK;
}

hidet_status MODEL_open(const char *path, int threads, MODEL_handle **opened) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (opened) *opened = NULL;
    if (!path || !opened) return refuse(HIDET_BAD_ARGUMENT, "weights_path or opened is NULL");
    if (threads < 0 || threads > MAX_THREADS)
        return refuse(HIDET_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    if (lacking())
        return refuse(HIDET_UNSUPPORTED_CPU, "the library was built for " ARCH ", and this processor lacks %s",
                      lacking());

    const char *weights = NULL;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return refuse(HIDET_BAD_WEIGHTS, "cannot read %s: %m", path);
    hidet_status status = map_weights(file, path, &weights);
    close(file);
    if (status) return status;
    if (!(*opened = calloc(1, sizeof **opened))) {
        munmap((void *)weights, WEIGHTS_BYTES);
        return refuse(HIDET_OUT_OF_MEMORY, "out of memory");
    }
    pthread_once(&once, start_pool);
    (*opened)->weights = weights, (*opened)->threads = threads ? threads : cores;
    return HIDET_OK;
}

static void drop(workspace *space) {
    if (space) munmap(space, space->mapped);
}

void MODEL_close(MODEL_handle *opened) {
    if (!opened) return;
    for (int i = 0; i < KEPT_WORKSPACES; i++) drop(opened->idle[i]);
    munmap((void *)opened->weights, WEIGHTS_BYTES);
    free(opened);
}

/* Running */

static workspace *borrow(MODEL_handle *opened, size_t bytes) {
    workspace *space = NULL;
    for (int i = 0; i < KEPT_WORKSPACES && !space; i++) space = atomic_exchange(&opened->idle[i], NULL);
    if (space && space->room >= bytes) return space;
    drop(space);
    size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : ALIGNMENT, mapped = bytes + alignment;
    space = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (space == MAP_FAILED) return NULL;
    if (alignment == HUGE_PAGE) madvise(space, mapped, MADV_HUGEPAGE);
    *space = (workspace){mapped, bytes, (char *)space + alignment - (uintptr_t)space % alignment};
    return space;
}

static void give_back(MODEL_handle *opened, workspace *space) {
    for (int i = 0; i < KEPT_WORKSPACES && space; i++) space = atomic_exchange(&opened->idle[i], space);
    drop(space);
}

/* Fills in the first of `buffers`. */
static hidet_status place(const hidet_tensor *inputs, const hidet_tensor *outputs, const size_t *bytes,
                          void **buffers) {
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        const hidet_spec *spec = &ports[i].spec;
        const hidet_tensor *given =
            i < INPUTS ? &inputs[i] : spec->donor < 0 ? &outputs[i - INPUTS] : &inputs[spec->donor];
        const char *role = i < INPUTS ? "input" : "output";
        uintptr_t start = (uintptr_t)(buffers[i] = given->data);
        if (!bytes[i]) continue;
        if (!start || given->bytes < bytes[i])
            return refuse(HIDET_BAD_ARGUMENT, "the %s '%s' needs %zu bytes, and has %zu", role, spec->name, bytes[i],
                          start ? given->bytes : 0);
        if (start % spec->element_bytes)
            return refuse(HIDET_BAD_ARGUMENT, "the %s '%s' is not aligned to %zu bytes", role, spec->name,
                          spec->element_bytes);
        for (int j = 0; j < i && i >= INPUTS; j++) {
            uintptr_t other = (uintptr_t)buffers[j];
            if (j != spec->donor && bytes[j] && start < other + bytes[j] && other < start + bytes[i])
                return refuse(HIDET_BAD_ARGUMENT, "the output '%s' overlaps '%s'", spec->name, ports[j].spec.name);
        }
    }
    return HIDET_OK;
}

hidet_status MODEL_run(MODEL_handle *opened, const hidet_tensor *inputs, hidet_tensor *outputs) {
    int64_t values[VALUES], sizes[SYMBOLS], offsets[SLOTS + 1] = {0};
    size_t bytes[INPUTS + OUTPUTS + 1];
    void *buffers[INPUTS + OUTPUTS + WEIGHTS + SLOTS + 1];
    if (!opened) return refuse(HIDET_BAD_ARGUMENT, "the model is not open");
    hidet_status status = bind(inputs, outputs, opened->threads, values, bytes);
    if (status || (status = place(inputs, outputs, bytes, buffers))) return status;

    for (int i = 0; i < SLOTS; i++) {
        if (values[slots[i]] >= MAX_BYTES - offsets[i] - ALIGNMENT)
            return refuse(HIDET_OUT_OF_MEMORY, "these input shapes need more bytes than can be addressed");
        offsets[i + 1] = offsets[i] + (values[slots[i]] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    workspace *space = borrow(opened, offsets[SLOTS]);
    if (!space) return refuse(HIDET_OUT_OF_MEMORY, "cannot allocate %" PRId64 " bytes of workspace", offsets[SLOTS]);
    for (int i = 0; i < WEIGHTS; i++) buffers[INPUTS + OUTPUTS + i] = (void *)(opened->weights + weight_offsets[i]);
    for (int i = 0; i < SLOTS; i++) buffers[INPUTS + OUTPUTS + WEIGHTS + i] = space->start + offsets[i];
    for (int i = 0; i < SYMBOLS; i++) sizes[i] = values[symbols[i].value];
    int64_t result = hidet_run(steps_for(sizes), STEPS, buffers, sizes, NULL);
    give_back(opened, space);
    if (result) return refuse(HIDET_BAD_DATA, "%s in %s", failures[result & 0xff], step_names[(result >> 8) - 1]);

    describe(outputs, values);
    for (int i = 0; i < OUTPUTS; i++)
        if (ports[INPUTS + i].spec.donor >= 0)
            outputs[i].data = buffers[INPUTS + i], outputs[i].bytes = bytes[INPUTS + i];
    return HIDET_OK;
}
