/* Runs one kernel after another, each on buffers of its own of exactly their size. sanitizer.py is the other end.
 *
 *     request    kernel, inputs, outputs, sizes, given;  each size;  each buffer's bytes;  the first `given` buffers
 *     reply      status;  each output
 */
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

extern const hidet_kernel kernels[];

static void receive(void *data, int64_t bytes) {
    if (fread(data, 1, bytes, stdin) != (size_t)bytes) exit(0);
}

/* Backwards, as no iteration may count on another. */
static void in_turn(hidet_context *cx, hidet_part part, const void *frame, int64_t count) {
    for (int64_t i = count; i--;) part(frame, i, i + 1, i % cx->threads);
}

int main(void) {
    for (;;) {
        struct { int64_t kernel, inputs, outputs, sizes, given; } head;
        receive(&head, sizeof head);
        int64_t count = head.inputs + head.outputs, sizes[head.sizes], bytes[count];
        receive(sizes, sizeof sizes);
        receive(bytes, sizeof bytes);
        char *buffers[count];
        for (int64_t i = 0; i < count; i++) {
            buffers[i] = (char *)malloc(bytes[i]) + !bytes[i]; /* an empty allocation is given one byte */
            if (i < head.given) receive(buffers[i], bytes[i]);
        }
        hidet_context cx = {in_turn, sizes[0], 0, 0};
        kernels[head.kernel](&cx, (void **)buffers, sizes + 1);
        fwrite(&cx.status, sizeof cx.status, 1, stdout);
        for (int64_t i = 0; i < count; i++) {
            if (i >= head.inputs) fwrite(buffers[i], 1, bytes[i], stdout);
            free(buffers[i] - !bytes[i]);
        }
        fflush(stdout);
    }
}
