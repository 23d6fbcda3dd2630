/* A built-in field's Runge–Kutta flow and its adjoint, and the nearest centre, in float32.
 *
 * Each lane of a vector holds one point, so a group of points goes through all its steps without
 * leaving the first-level cache, and no point's result depends on its neighbours or the threads.
 * Matrices are row-major. fields.py defines `outer` and `inner`.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

typedef struct {
    const float *outer, *inner;
    long size, units, width; /* width = size + 1 + units, the number of features */
} field;

static const vector ZERO;
static const float AHEAD[4] = {0, 0.5f, 0.5f, 1};
static const float WEIGHT[4] = {1 / 6.f, 1 / 3.f, 1 / 3.f, 1 / 6.f};

static inline vector either(integers first, vector a, vector b) {
    return (vector)((first & (integers)a) | (~first & (integers)b));
}

/* With x = n ln(2) / 2 + h, exp(2x) = 2^n (even + odd) / (even - odd) by Padé's [3/3] fraction,
 * which is good to 1e-8 for so small an h. NaN stays NaN. */
static inline vector tangent(vector x) {
    const float rounder = 12582912; /* 1.5 · 2^23: adding it leaves an integer in the low bits */
    x = either(x > 10, ZERO + 10, either(x < -10, ZERO - 10, x));
    vector shifted = x * 2.88539008f + rounder, h = x - (shifted - rounder) * 0.34657359f;
    vector power = (vector)((((integers)shifted + 127) & 255) << 23), square = h * h;
    vector even = 1 + 0.4f * square, odd = h + h * square * (1 / 15.f);
    return ((power - 1) * even + (power + 1) * odd) / ((power + 1) * even + (power - 1) * odd);
}

static vector *zeros(long count) {
    vector *memory = aligned_alloc(sizeof(vector), count * sizeof(vector));
    return memory ? memset(memory, 0, count * sizeof(vector)) : NULL;
}

/* Rows `first` onwards of a (count, size) matrix, one to a lane. Spare lanes get zero. */
static inline void load(const float *rows, long first, long count, long size, vector *to) {
    for (long i = 0; i < size; i++) to[i] = ZERO;
    for (long lane = 0; lane < LANES && first + lane < count; lane++)
        for (long i = 0; i < size; i++) to[i][lane] = rows[(first + lane) * size + i];
}

static inline void store(const vector *from, long first, long count, long size, float *rows) {
    for (long lane = 0; lane < LANES && first + lane < count; lane++)
        for (long i = 0; i < size; i++) rows[(first + lane) * size + i] = from[i][lane];
}

/* y[i] += the sum over j of matrix[i · down + j · across] x[j], for `rows` rows at once. */
static inline __attribute__((always_inline)) void add_rows(
    int rows, const float *matrix, long down, long across, long columns, const vector *x, vector *y
) {
    vector sums[8];
    for (int i = 0; i < rows; i++) sums[i] = y[i];
    for (long j = 0; j < columns; j++)
        for (int i = 0; i < rows; i++) sums[i] += matrix[i * down + j * across] * x[j];
    for (int i = 0; i < rows; i++) y[i] = sums[i];
}

static void add_product(
    const float *matrix, long down, long across, long rows, long columns, const vector *x, vector *y
) {
#define BY(n) \
    for (; rows >= n; rows -= n, matrix += n * down, y += n) \
        add_rows(n, matrix, down, across, columns, x, y);
    BY(8) BY(4) BY(3) BY(2) BY(1)
}

static inline void clear(vector *x, long count) {
    for (long i = 0; i < count; i++) x[i] = ZERO;
}

/* One step from `here`, in place. Each of its four stages leaves its features and then its slope,
 * width + size vectors, in `stages`. */
static void step(field f, vector *here, vector stride, vector *stages) {
    long pitch = f.width + f.size;
    for (int stage = 0; stage < 4; stage++) {
        vector *features = stages + stage * pitch, *hidden = features + f.size + 1;
        for (long i = 0; i < f.size; i++)
            features[i] = stage ? here[i] + AHEAD[stage] * stride * features[i - f.size] : here[i];
        features[f.size] = ZERO + 1;
        clear(hidden, f.units + f.size);
        add_product(f.inner, f.size + 1, 1, f.units, f.size + 1, features, hidden);
        for (long j = 0; j < f.units; j++) hidden[j] = tangent(hidden[j]);
        add_product(f.outer, f.width, 1, f.size, f.width, features, features + f.width);
    }
    for (long i = 0; i < f.size; i++) {
        vector slope = ZERO;
        for (int stage = 0; stage < 4; stage++)
            slope += WEIGHT[stage] * stages[stage * pitch + f.width + i];
        here[i] += stride * slope;
    }
}

/* Each function below returns nonzero if it ran out of memory. */

int flow(const float *outer, const float *inner, const float *start, const float *times,
         float *end, long count, long size, long units, long steps, long threads) {
    field f = {outer, inner, size, units, size + 1 + units};
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed) if (count > 4 * LANES)
    {
        vector *here = zeros(size + 4 * (f.width + size)), time;
        failed = !here;
#pragma omp for schedule(static)
        for (long first = 0; first < count; first += LANES) {
            if (!here) continue;
            load(start, first, count, size, here);
            load(times, first, count, 1, &time);
            for (long n = 0; n < steps; n++) step(f, here, time / (float)steps, here + size);
            store(here, first, count, size, end);
        }
        free(here);
    }
    return failed;
}

/* sums[i][j] += stride · a[i] · b[j] */
static inline void add_outer(
    const vector *a, long rows, const vector *b, long columns, vector stride, vector *sums
) {
    for (long i = 0; i < rows; i++, sums += columns) {
        vector scaled = stride * a[i];
        for (long j = 0; j < columns; j++) sums[j] += scaled * b[j];
    }
}

/* Undo a step: `of_here` turns from its end's cotangent into its start's, `sums` gains the
 * gradients in `outer` and in the transpose of `inner`, and the stride's gradient is returned.
 * The cotangents within a stage are per unit of stride. */
static vector step_back(
    field f, const vector *stages, vector stride, vector *of_here, vector *sums, vector *scratch
) {
    vector *of_end = scratch, *of_slope = of_end + f.size, *of_features = of_slope + f.size;
    vector *of_hidden = of_features + f.size + 1, of_stride = ZERO;
    memcpy(of_end, of_here, f.size * sizeof(vector));
    for (int stage = 3; stage >= 0; stage--) {
        const vector *features = stages + stage * (f.width + f.size);
        const vector *hidden = features + f.size + 1;
        for (long i = 0; i < f.size; i++) {
            of_slope[i] = WEIGHT[stage] * of_end[i];
            if (stage < 3) of_slope[i] += AHEAD[stage + 1] * stride * of_features[i];
            of_stride += of_slope[i] * features[f.width + i];
        }
        clear(of_features, f.width);
        add_product(f.outer, 1, f.width, f.width, f.size, of_slope, of_features);
        for (long j = 0; j < f.units; j++) of_hidden[j] *= 1 - hidden[j] * hidden[j];
        add_product(f.inner, 1, f.size + 1, f.size, f.units, of_hidden, of_features);
        add_outer(of_slope, f.size, features, f.width, stride, sums);
        add_outer(features, f.size + 1, of_hidden, f.units, stride, sums + f.size * f.width);
        for (long i = 0; i < f.size; i++) of_here[i] += stride * of_features[i];
    }
    return of_stride;
}

/* The gradients of <cotangent, end>. Each `share` of points sums those of the coefficients into
 * its own row of `of_field`, as in `step_back`. With `by_point`, each point has a row instead. */
int adjoint(const float *outer, const float *inner, const float *start, const float *times,
            const float *cotangent, float *of_field, float *of_start, float *of_times,
            long share, long by_point, long count, long size, long units, long steps,
            long threads) {
    field f = {outer, inner, size, units, size + 1 + units};
    long pitch = 4 * (f.width + size), coefficients = size * f.width + (size + 1) * units;
    int failed = 0;
#pragma omp parallel for num_threads(threads) reduction(| : failed) schedule(static)
    for (long begin = 0; begin < count; begin += share) {
        vector *here = zeros(size + coefficients + (steps + 1) * pitch), time;
        failed |= !here;
        if (!here) continue;
        vector *sums = here + size, *scratch = sums + coefficients, *stages = scratch + pitch;
        for (long first = begin; first < begin + share && first < count; first += LANES) {
            load(start, first, count, size, here);
            load(times, first, count, 1, &time);
            vector stride = time / (float)steps, of_time = ZERO;
            for (long n = 0; n < steps; n++) step(f, here, stride, stages + n * pitch);
            load(cotangent, first, count, size, here);
            for (long n = steps - 1; n >= 0; n--)
                of_time += step_back(f, stages + n * pitch, stride, here, sums, scratch);
            of_time /= (float)steps;
            store(here, first, count, size, of_start);
            store(&of_time, first, count, 1, of_times);
            if (by_point) {
                store(sums, first, count, coefficients, of_field);
                clear(sums, coefficients);
            }
        }
        for (long i = 0; i < coefficients && !by_point; i++) {
            float total = 0;
            for (int lane = 0; lane < LANES; lane++) total += sums[i][lane];
            of_field[begin / share * coefficients + i] = total;
        }
        free(here);
    }
    return failed;
}

/* For each point, the first row of `planes` (cells, size + 1) whose plane · [point, 1] is least. */
int lowest(const float *planes, const float *points, int64_t *found,
           long count, long size, long cells, long threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed) if (count > 64 * LANES)
    {
        vector *point = zeros(size + 1 + cells);
        failed = !point;
#pragma omp for schedule(static)
        for (long first = 0; first < count; first += LANES) {
            if (!point) continue;
            vector *heights = point + size + 1, least = ZERO + __builtin_inff(), best = ZERO;
            load(points, first, count, size, point);
            point[size] = ZERO + 1;
            clear(heights, cells);
            add_product(planes, size + 1, 1, cells, size + 1, point, heights);
            for (long cell = 0; cell < cells; cell++) {
                integers lower = heights[cell] < least;
                least = either(lower, heights[cell], least);
                best = either(lower, ZERO + (float)cell, best);
            }
            for (long lane = 0; lane < LANES && first + lane < count; lane++)
                found[first + lane] = best[lane];
        }
        free(point);
    }
    return failed;
}
