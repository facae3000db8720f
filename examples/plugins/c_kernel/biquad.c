/* A second-order recursive filter over each row. It stands for any kernel that you already have. */
#include <stdint.h>

void biquad(const float *x, float *y, int64_t rows, int64_t length, const float b[3], const float a[2]) {
    for (int64_t row = 0; row < rows; row++) {
        float first = 0, second = 0;
        for (int64_t i = row * length; i < (row + 1) * length; i++) {
            y[i] = b[0] * x[i] + first;
            first = b[1] * x[i] - a[0] * y[i] + second;
            second = b[2] * x[i] - a[1] * y[i];
        }
    }
}
