/* A compiled model, exported by hidet-core. Link with its library, and keep its .weights file at hand.
 *
 * SIGNATURE
 *
 * A function that returns a status returns HIDET_OK (0), or else leaves a message for MODEL_error.
 * Any number of threads may use one open model at once, and a forked child may go on using it.
 */
#ifndef HIDET_EXPORTED_MODEL_H
#define HIDET_EXPORTED_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These types are the same for every model, so one file may include the headers of several. */
#ifndef HIDET_TYPES_VERSION
#define HIDET_TYPES_VERSION 1
#define HIDET_MAX_RANK 12

typedef enum {
    HIDET_OK,
    HIDET_BAD_ARGUMENT,    /* a tensor's type, shape or memory does not suit the model */
    HIDET_BAD_DATA,        /* the inputs' values do not: an index is out of range, say */
    HIDET_BAD_WEIGHTS,     /* the file is missing, damaged, or for another library */
    HIDET_UNSUPPORTED_CPU, /* the library was built for a better processor */
    HIDET_OUT_OF_MEMORY
} hidet_status;

typedef enum {
    HIDET_BOOL = 1, /* one byte each */
    HIDET_INT8, HIDET_INT16, HIDET_INT32, HIDET_INT64,
    HIDET_UINT8, HIDET_UINT16, HIDET_UINT32, HIDET_UINT64,
    HIDET_FLOAT16, HIDET_BFLOAT16, HIDET_FLOAT32, HIDET_FLOAT64
} hidet_dtype;

/* Dense and row-major. `data` is the caller's, has room for `bytes`, and is aligned as its elements need. */
typedef struct {
    void *data;
    size_t bytes;
    hidet_dtype dtype;
    int rank;
    int64_t shape[HIDET_MAX_RANK];
} hidet_tensor;

/* An input or output as the model declares it. A size that may vary is -1.
 * `donor` is -1, or for an output, the input that it is written over. */
typedef struct {
    const char *name;
    hidet_dtype dtype;
    size_t element_bytes;
    int rank;
    int64_t shape[HIDET_MAX_RANK];
    int donor;
} hidet_spec;

#elif HIDET_TYPES_VERSION != 1
#error "these headers come from different versions of hidet-core; export the models again with one"
#endif

typedef struct MODEL_handle MODEL_handle;

enum { MODEL_num_inputs = NUM_INPUTS, MODEL_num_outputs = NUM_OUTPUTS };

/* NULL beyond the last. */
const hidet_spec *MODEL_input(int position);
const hidet_spec *MODEL_output(int position);

/* Reads the weights and checks them. Each run uses `threads`; 0 means the cores that this process may use. */
hidet_status MODEL_open(const char *weights_path, int threads, MODEL_handle **opened);

/* The same, but maps the file, so that processes share its pages. Until MODEL_close the file may be replaced by
 * rename, and must not be written to. */
hidet_status MODEL_open_mapped(const char *weights_path, int threads, MODEL_handle **opened);

/* No call may be in flight. NULL is allowed. */
void MODEL_close(MODEL_handle *opened);

/* Sets the dtype, rank, shape and bytes of each output, from the dtype, rank and shape of each input.
 * An output whose shape the data decides gets 0 bytes, and -1 for each size that may vary. */
hidet_status MODEL_shapes(const hidet_tensor *inputs, hidet_tensor *outputs);

/* Each output needs its `data` and `bytes`, and gets its dtype, rank and shape. One with a donor needs nothing, and
 * gets the donor's memory. No other input is written to. One whose shape the data decides needs nothing either: a
 * run that succeeds gives it new memory, which the caller releases with free(). */
hidet_status MODEL_run(MODEL_handle *opened, const hidet_tensor *inputs, hidet_tensor *outputs);

/* Why this thread's last failed call failed. */
const char *MODEL_error(void);

#ifdef __cplusplus
}
#endif
#endif
