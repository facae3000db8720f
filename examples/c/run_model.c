/* Run an exported model from C, on inputs in raw files.
 *
 *     hidet export-c model.onnx -o exported
 *     cc run_model.c -I exported -L exported -l model -Wl,-rpath,'$ORIGIN/exported' -o run_model
 *     ./run_model exported/model.weights 1x16 ids.bin 1x16 mask.bin
 *
 * Each input is a shape and a file, such as NumPy's `tofile` writes. The outputs go to output0.bin, output1.bin, ...
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void require(int condition, const char *complaint, const char *detail) {
    if (condition) return;
    fprintf(stderr, "run_model: %s%s\n", complaint, detail);
    exit(1);
}

static void check(hidet_status status) { require(status == HIDET_OK, "", model_error()); }

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    require(memory != NULL, "out of memory", "");
    return memory;
}

/* The library checks the shape, and that the file is long enough for it. */
static hidet_tensor read_input(const hidet_spec *spec, const char *shape, const char *path) {
    hidet_tensor tensor = {.dtype = spec->dtype};
    for (char *end; *shape; shape = end + (*end == 'x')) {
        require(tensor.rank < HIDET_MAX_RANK, "too many sizes for ", spec->name);
        tensor.shape[tensor.rank++] = strtoll(shape, &end, 10);
        require(end != shape, "expected a shape such as 1x16 for ", spec->name);
    }
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0 && ftell(file) >= 0, "cannot read ", path);
    tensor.bytes = (size_t)ftell(file);
    tensor.data = allocate(tensor.bytes);
    rewind(file);
    require(fread(tensor.data, 1, tensor.bytes, file) == tensor.bytes, "cannot read ", path);
    fclose(file);
    return tensor;
}

static void write_output(int position, const hidet_tensor *tensor) {
    char path[32];
    snprintf(path, sizeof path, "output%d.bin", position);
    FILE *file = fopen(path, "wb");
    require(file && (!tensor->bytes || fwrite(tensor->data, tensor->bytes, 1, file) == 1) && !fclose(file),
            "cannot write ", path);
    printf("%s [", model_output(position)->name);
    for (int axis = 0; axis < tensor->rank; axis++) printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    printf("] is in %s\n", path);
}

int main(int argc, char **argv) {
    if (argc != 2 + 2 * model_num_inputs) {
        fprintf(stderr, "usage: run_model WEIGHTS");
        for (int i = 0; i < model_num_inputs; i++) fprintf(stderr, " SHAPE FILE(%s)", model_input(i)->name);
        fprintf(stderr, "\n");
        return 2;
    }
    model_handle *model;
    check(model_open(argv[1], 0, &model));

    hidet_tensor inputs[model_num_inputs], outputs[model_num_outputs];
    for (int i = 0; i < model_num_inputs; i++) inputs[i] = read_input(model_input(i), argv[2 + 2 * i], argv[3 + 2 * i]);

    /* The caller allocates the outputs whose sizes follow from the inputs' shapes. The run allocates the others. */
    check(model_shapes(inputs, outputs));
    for (int i = 0; i < model_num_outputs; i++)
        outputs[i].data = model_output(i)->donor < 0 && outputs[i].bytes ? allocate(outputs[i].bytes) : NULL;
    check(model_run(model, inputs, outputs));

    for (int i = 0; i < model_num_outputs; i++) {
        write_output(i, &outputs[i]);
        if (model_output(i)->donor < 0) free(outputs[i].data);
    }
    for (int i = 0; i < model_num_inputs; i++) free(inputs[i].data);
    model_close(model);
    return 0;
}
