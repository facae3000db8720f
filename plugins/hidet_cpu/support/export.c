/* The functions of export.h. All that is particular to a model is in the generated tables.h:
 *
 *     evaluate()      from the input shapes to `values`: every size, condition and slot that the plan has
 *     the tables      what each value is for, as positions in `values`
 *     program_for()   the plan's program, for program.c, with the kernels that were tuned for these sizes
 *     deferred()      the few sizes that the program leaves to C
 *
 * This file is compiled for the plainest processor of its kind, so that it can say when the kernels cannot run.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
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
#include "machine.h"
#include "program.h"
#include "scalar.h"

#define ALIGNMENT 64
#define MAX_THREADS 1024
#define MAX_BYTES (INT64_C(1) << 62)
#define SMALL_WORKSPACE (1 << 20)
#define DRAWS_PER_RUN (INT64_C(1) << 28)

void hidet_start(int64_t cores);

/* `sizes` are positions in `values`; or registers, for an output whose shape the data decides. */
typedef struct {
    hidet_spec spec;
    bool is_data_dependent;
    int sizes[HIDET_MAX_RANK];
} port;

typedef struct {
    int value;
    const char *text;
} labelled;

typedef struct {
    int buffer, value;
} slot;

/* A weights file begins with this, and has each weight at a multiple of ALIGNMENT. */
typedef struct {
    char magic[8];
    uint64_t version, bytes, checksum;
    unsigned char layout[32];
} weights_header;

/* Sizes must not wrap. This is for `evaluate` and `deferred`, which have the flag. */
#define CHECKED(op, a, b) ({ int64_t exact; wrapped |= __builtin_##op##_overflow(a, b, &exact); exact; })

#include "tables.h"

enum { INPUTS = MODEL_num_inputs, OUTPUTS = MODEL_num_outputs, WORKSPACE = BUFFERS };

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

/* Fills `values`, and `bytes` for the inputs and then the outputs; with 0 where the data decides. */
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
        int64_t total = ports[i].is_data_dependent ? 0 : ports[i].spec.element_bytes;
        for (int axis = 0; axis < ports[i].spec.rank && total; axis++)
            total = CHECKED(mul, total, values[ports[i].sizes[axis]]);
        wrapped |= total >= MAX_BYTES;
        bytes[i] = total;
    }
    return wrapped ? refuse(HIDET_BAD_ARGUMENT, "these input shapes need more bytes than can be addressed") : HIDET_OK;
}

/* Before a run there are no `registers`. */
static void describe(hidet_tensor *outputs, const int64_t *values, const int64_t *registers) {
    for (int i = 0; i < OUTPUTS; i++) {
        const port *declared = &ports[INPUTS + i];
        const int64_t *sizes = declared->is_data_dependent ? registers : values;
        outputs[i].dtype = declared->spec.dtype, outputs[i].rank = declared->spec.rank;
        for (int axis = 0; axis < declared->spec.rank; axis++)
            outputs[i].shape[axis] = sizes ? sizes[declared->sizes[axis]] : declared->spec.shape[axis];
    }
}

hidet_status MODEL_shapes(const hidet_tensor *inputs, hidet_tensor *outputs) {
    int64_t values[VALUES];
    size_t bytes[INPUTS + OUTPUTS + 1];
    hidet_status status = bind(inputs, outputs, 1, values, bytes);
    if (status) return status;
    describe(outputs, values, NULL);
    for (int i = 0; i < OUTPUTS; i++) outputs[i].bytes = bytes[INPUTS + i];
    return HIDET_OK;
}

/* Opening and closing */

/* The memory of one call in flight. After the plan's buffers comes the workspace, which holds the `slots`. */
typedef struct frame {
    struct frame *next;
    void *buffers[BUFFERS + 1];
    int64_t capacities[BUFFERS + 1], registers[REGISTERS];
} frame;

struct MODEL_handle {
    void *weights;
    bool is_mapped;
    int64_t threads;
    _Atomic int64_t runs;
    frame *idle;
};

/* Callers that need much memory take tickets, and hold none until there are cores for them. The lock also guards
 * each handle's idle frames. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int64_t tickets, finished;
} queue = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, 0};

static int64_t cores;

static void lock_queue(void) { pthread_mutex_lock(&queue.lock); }
static void unlock_queue(void) { pthread_mutex_unlock(&queue.lock); }

/* Only the forking thread exists in a child. */
static void forget_callers(void) {
    pthread_cond_init(&queue.changed, NULL);
    queue.tickets = queue.finished = 0;
    unlock_queue();
}

static void start(void) {
    cores = hidet_usable_cores();
    hidet_start(cores = cores > MAX_THREADS ? MAX_THREADS : cores);
    pthread_atfork(lock_queue, unlock_queue, forget_callers);
}

/* Odd multipliers: no change to one word, and no exchange of two neighbours, leaves it as it was. */
static uint64_t checksum(const uint64_t *words, size_t count) {
    uint64_t sum = 0;
    for (size_t i = sizeof(weights_header) / sizeof *words; i < count; i++) sum += words[i] * (2 * i + 1);
    return sum;
}

static bool read_whole(int file, char *bytes) {
    for (uint64_t done = 0; done < WEIGHTS_BYTES;) {
        errno = EIO; /* if the file has been cut short meanwhile */
        ssize_t count = pread(file, bytes + done, WEIGHTS_BYTES - done, (off_t)done);
        if (count > 0) done += count;
        else if (errno != EINTR) return false;
    }
    return true;
}

static hidet_status load_weights(int file, const char *path, MODEL_handle *opened) {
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
    if (opened->is_mapped) {
        void *pages = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_SHARED, file, 0);
        if (pages == MAP_FAILED)
            return refuse(errno == ENOMEM ? HIDET_OUT_OF_MEMORY : HIDET_BAD_WEIGHTS, "cannot map %s: %m", path);
        madvise(opened->weights = pages, WEIGHTS_BYTES, MADV_HUGEPAGE);
    } else {
        if (!hidet_reserve(&opened->weights, &(int64_t){0}, WEIGHTS_BYTES, 0))
            return refuse(HIDET_OUT_OF_MEMORY, "cannot allocate %" PRIu64 " bytes for %s", WEIGHTS_BYTES, path);
        if (!read_whole(file, opened->weights)) return refuse(HIDET_BAD_WEIGHTS, "cannot read %s: %m", path);
    }
    if (checksum(opened->weights, WEIGHTS_BYTES / sizeof(uint64_t)) != header.checksum)
        return refuse(HIDET_BAD_WEIGHTS, "%s is damaged: it does not match its checksum", path);
    return HIDET_OK;
}

static hidet_status open_model(const char *path, int threads, bool is_mapped, MODEL_handle **opened) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (opened) *opened = NULL;
    if (!path || !opened) return refuse(HIDET_BAD_ARGUMENT, "weights_path or opened is NULL");
    if (threads < 0 || threads > MAX_THREADS)
        return refuse(HIDET_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    if (lacking())
        return refuse(HIDET_UNSUPPORTED_CPU, "the library was built for " ARCH ", and this processor lacks %s",
                      lacking());

    pthread_once(&once, start);

    MODEL_handle *handle = calloc(1, sizeof *handle);
    if (!handle) return refuse(HIDET_OUT_OF_MEMORY, "out of memory");
    handle->is_mapped = is_mapped, handle->threads = threads ? threads : cores;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    hidet_status status =
        file < 0 ? refuse(HIDET_BAD_WEIGHTS, "cannot read %s: %m", path) : load_weights(file, path, handle);
    if (file >= 0) close(file);
    if (status) MODEL_close(handle);
    else *opened = handle;
    return status;
}

hidet_status MODEL_open(const char *path, int threads, MODEL_handle **opened) {
    return open_model(path, threads, false, opened);
}

hidet_status MODEL_open_mapped(const char *path, int threads, MODEL_handle **opened) {
    return open_model(path, threads, true, opened);
}

static void drop(frame *frames) {
    for (frame *next; frames; frames = next) {
        next = frames->next;
        hidet_free_blocks(frames->buffers, frames->capacities, BUFFERS + 1);
        free(frames);
    }
}

void MODEL_close(MODEL_handle *opened) {
    if (!opened) return;
    drop(opened->idle);
    if (!opened->is_mapped) free(opened->weights);
    else if (opened->weights) munmap(opened->weights, WEIGHTS_BYTES);
    free(opened);
}

/* Running */

static frame *take_frame(MODEL_handle *opened, bool queues) {
    int64_t most = cores > opened->threads ? cores / opened->threads : 1;
    lock_queue();
    if (queues)
        for (int64_t ticket = queue.tickets++; ticket >= queue.finished + most;)
            pthread_cond_wait(&queue.changed, &queue.lock);
    frame *own = opened->idle;
    if (own) opened->idle = own->next;
    unlock_queue();
    if (own || !(own = calloc(1, sizeof *own))) return own;
    memcpy(own->registers, initial_registers, sizeof own->registers);
    for (int i = 0; i < WEIGHTS; i++) own->buffers[INPUTS + OUTPUTS + i] = (char *)opened->weights + weight_offsets[i];
    return own;
}

/* When the last caller has left the queue, only one frame is kept. */
static void give_back(MODEL_handle *opened, frame *own, bool queues) {
    frame *spare = NULL;
    lock_queue();
    if (queues) {
        if (++queue.finished == queue.tickets) spare = opened->idle, opened->idle = NULL;
        pthread_cond_broadcast(&queue.changed);
    }
    if (own) own->next = opened->idle, opened->idle = own;
    unlock_queue();
    drop(spare);
}

/* Checks the memory of the inputs and outputs, and fills in their addresses. */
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

static hidet_status explain(int64_t position, int status) {
    const labelled *origin = origins;
    while (origin + 1 < origins + ORIGINS && origin[1].value <= position) origin++;
    if (status == HIDET_STOP_TOO_LARGE)
        return refuse(HIDET_OUT_OF_MEMORY, "a size is too large for memory in %s", origin->text);
    if (status == HIDET_STOP_REFUSED) return refuse(HIDET_BAD_DATA, "the sizes do not suit %s", origin->text);
    return refuse(HIDET_BAD_DATA, "%s in %s", failures[status], origin->text);
}

static hidet_status interpret(MODEL_handle *opened, frame *own) {
    int64_t *r = own->registers;
    if (DRAWS_REGISTER) {
        uint64_t entropy;
        if (getentropy(&entropy, sizeof entropy)) return refuse(HIDET_UNSUPPORTED_CPU, "cannot get a random seed: %m");
        r[DRAWS_REGISTER] = opened->runs++ * DRAWS_PER_RUN, r[ENTROPY_REGISTER] = entropy >> 2;
    }
    const int64_t *table = program_for(r);
    for (int64_t stop, next = 0; (stop = hidet_interpret(table, next, own->buffers, own->capacities, r, NULL));) {
        if ((stop & 0xff) != HIDET_STOP_PAUSE) return explain(stop >> 8, stop & 0xff);
        if (deferred(stop >> 8, r)) return explain(stop >> 8, HIDET_STOP_TOO_LARGE);
        next = (stop >> 8) + HIDET_INSTRUCTION_WORDS;
    }
    return HIDET_OK;
}

/* Describes the outputs, and copies those whose shapes the data has decided out of their blocks. */
static hidet_status deliver(const frame *own, const int64_t *values, const size_t *bytes, hidet_tensor *outputs) {
    describe(outputs, values, own->registers);
    for (int i = 0; i < OUTPUTS; i++) {
        const port *declared = &ports[INPUTS + i];
        hidet_tensor *y = &outputs[i];
        if (declared->spec.donor >= 0) y->data = own->buffers[INPUTS + i], y->bytes = bytes[INPUTS + i];
        if (!declared->is_data_dependent) continue;
        y->bytes = declared->spec.element_bytes;
        for (int axis = 0; axis < y->rank; axis++) y->bytes *= y->shape[axis];
        if (!(y->data = malloc(y->bytes ? y->bytes : 1))) {
            while (i--)
                if (ports[INPUTS + i].is_data_dependent) free(outputs[i].data), outputs[i].data = NULL;
            return refuse(HIDET_OUT_OF_MEMORY, "cannot allocate %zu bytes for '%s'", y->bytes, declared->spec.name);
        }
        if (y->bytes) memcpy(y->data, own->buffers[INPUTS + i], y->bytes);
    }
    return HIDET_OK;
}

hidet_status MODEL_run(MODEL_handle *opened, const hidet_tensor *inputs, hidet_tensor *outputs) {
    int64_t values[VALUES], offsets[SLOTS + 1] = {0};
    size_t bytes[INPUTS + OUTPUTS + 1];
    void *addresses[INPUTS + OUTPUTS + 1];
    if (!opened) return refuse(HIDET_BAD_ARGUMENT, "the model is not open");
    hidet_status status = bind(inputs, outputs, opened->threads, values, bytes);
    if (status || (status = place(inputs, outputs, bytes, addresses))) return status;
    for (int i = 0; i < SLOTS; i++) {
        if (values[slots[i].value] >= MAX_BYTES - offsets[i] - ALIGNMENT)
            return refuse(HIDET_OUT_OF_MEMORY, "these input shapes need more bytes than can be addressed");
        offsets[i + 1] = offsets[i] + (values[slots[i].value] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }

    bool queues = BLOCKS || offsets[SLOTS] > SMALL_WORKSPACE;
    frame *own = take_frame(opened, queues);
    if (!own || !hidet_reserve(&own->buffers[WORKSPACE], &own->capacities[WORKSPACE], offsets[SLOTS], 0)) {
        status = refuse(HIDET_OUT_OF_MEMORY, "cannot allocate %" PRId64 " bytes of workspace", offsets[SLOTS]);
    } else {
        for (int i = 0; i < INPUTS + OUTPUTS; i++)
            if (!ports[i].is_data_dependent) own->buffers[i] = addresses[i];
        for (int i = 0; i < SLOTS; i++) own->buffers[slots[i].buffer] = (char *)own->buffers[WORKSPACE] + offsets[i];
        for (int i = 0; i < SYMBOLS; i++) own->registers[i] = values[symbols[i].value];
        if (!(status = interpret(opened, own))) status = deliver(own, values, bytes, outputs);
    }
    give_back(opened, own, queues);
    return status;
}
