/* Two exported models in one program, under many threads and a fork.
 *
 * `twice` adds its input [n, 64] to itself in place. `rows` gives 3 * (row index + 1) for each row asked for.
 */
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rows.h"
#include "twice.h"

static rows_handle *rows;
static twice_handle *twice;

static void call(int64_t n) {
    int64_t *ids = malloc(n * sizeof *ids);
    for (int64_t i = 0; i < n; i++) ids[i] = (i + n) % 50;
    hidet_tensor in = {ids, n * sizeof *ids, HIDET_INT64, 1, {n}}, middle, out;
    assert(rows_shapes(&in, &middle) == HIDET_OK);
    middle.data = malloc(middle.bytes);
    assert(rows_run(rows, &in, &middle) == HIDET_OK && twice_run(twice, &middle, &out) == HIDET_OK);
    assert(out.data == middle.data && out.rank == 2 && out.shape[0] == n && out.bytes == middle.bytes);
    for (int64_t i = 0; i < n * 64; i++) assert(((float *)out.data)[i] == 6 * (ids[i / 64] + 1));

    /* Each thread has its own message. */
    in.rank = 2 + n % 2;
    assert(rows_run(rows, &in, &middle) == HIDET_BAD_ARGUMENT && strstr(rows_error(), n % 2 ? "rank 3" : "rank 2"));
    free(ids), free(middle.data);
}

static void *calls(void *first) {
    for (int turn = 0; turn < 60; turn++) call(1 + (*(int *)first + 37 * turn) % 700);
    return NULL;
}

int main(void) {
    assert(twice_open("rows.weights", 0, &twice) == HIDET_BAD_WEIGHTS && strstr(twice_error(), "another library"));
    assert(rows_open("rows.weights", 3, &rows) == HIDET_OK && twice_open("twice.weights", 0, &twice) == HIDET_OK);
    pthread_t threads[8];
    int firsts[8], status;
    for (int i = 0; i < 8; i++) firsts[i] = 91 * i, pthread_create(&threads[i], NULL, calls, &firsts[i]);
    for (int i = 0; i < 5; i++) {
        pid_t child = fork();
        if (!child) alarm(120), call(600), _exit(0);
        assert(waitpid(child, &status, 0) == child && status == 0);
    }
    for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
    rows_close(rows), twice_close(twice);
    return 0;
}
