/* A convolution that skips the zeros of its input. Behind a ReLU, more than half are zeros.
 *
 * Input channels come in tiles of 64, and output channels in tiles whose `width` is 64 or 128. The
 * weights from one tile to another, for one tap, are a block of 16 or 32 KiB, which stays in the
 * first-level cache while a run of pixels passes. Each nonzero input adds one row of the block to
 * `width` sums that are held in registers.
 *
 * Where the mask on the output has more zeros than the input, the roles are exchanged: a tile of
 * the input is held in registers, and each open output takes its product with one row of a block.
 * Those blocks are the transposed convolution's.
 *
 * Maps are channels-last, and sparse.py lays out the weights.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif
#define TILE 64
#define HELD 8              /* independent vectors of sums, enough to keep two multipliers busy */
#define WIDE (HELD * LANES) /* the widest tile that they cover; a narrower one has several sets */
#define RUN 200             /* output pixels whose inputs and sums stay in the second-level cache */
#define PAGE 16             /* input pixels whose nonzeros are packed end to end */
#define LINE 16             /* floats in a cache line */
#define SAMPLE 1024         /* entries that show which side has more zeros */
#define CHAINS 4            /* independent sums in a product, so that none waits long for another */

/* Copied into its caller, where `width` is a constant. */
#define SPECIALISED static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

/* One tile of a few pixels. Pixel p's nonzeros are from start[p] up to start[p + 1], and `row` is
 * the offset in bytes of each one's weights within a block. */
typedef struct {
    float value[PAGE * TILE + 8];
    uint16_t row[PAGE * TILE + 8], start[PAGE + 1];
} page;

/* For each pattern of eight flags, the positions of those that are set. */
static uint8_t positions[256][8];

__attribute__((constructor)) static void fill_positions(void) {
    for (int flags = 0; flags < 256; flags++)
        for (int bit = 0, found = 0; bit < 8; bit++)
            if (flags >> bit & 1) positions[flags][found++] = bit;
}

/* Wide tiles halve the visits to each pixel. That pays even if a block fills the whole cache. */
int widest(void) { return WIDE; }

static inline long least(long a, long b) { return a < b ? a : b; }

/* Append one tile of pixel p. NaN counts as nonzero. */
SPECIALISED void pack(const float *x, long p, page *to, int width) {
    long count = p ? to->start[p] : (to->start[0] = 0);
    for (int c = 0; c < TILE; c += 8) {
        __m256 values = _mm256_loadu_ps(x + c);
        int flags = _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NEQ_UQ));
        __m128i kept = _mm_loadl_epi64((const __m128i *)positions[flags]);
        __m128i rows = _mm_add_epi16(_mm_cvtepu8_epi16(kept), _mm_set1_epi16(c));
        rows = _mm_mullo_epi16(rows, _mm_set1_epi16(width * sizeof(float)));
        values = _mm256_permutevar8x32_ps(values, _mm256_cvtepu8_epi32(kept));
        _mm256_storeu_ps(to->value + count, values);
        _mm_storeu_si128((__m128i *)(to->row + count), rows);
        count += __builtin_popcount(flags);
    }
    for (; count % (WIDE / width); count++) to->value[count] = 0, to->row[count] = 0;
    to->start[p + 1] = count;
}

SPECIALISED void accumulate(const page *from, long p, const float *block, vector *sums, int width) {
    int vectors = width / LANES, sets = WIDE / width;
    vector held[HELD] = {0};
    for (int v = 0; v < vectors; v++) held[v] = sums[v];
    for (long i = from->start[p], end = from->start[p + 1]; i < end; i += sets)
        for (int set = 0; set < sets; set++) {
            const vector *row = (const vector *)((const char *)block + from->row[i + set]);
            __asm__("" : "+r"(row)); /* an address in one register decodes faster than in two */
            for (int v = 0; v < vectors; v++)
                held[set * vectors + v] += from->value[i + set] * row[v];
        }
    for (int v = 0; v < vectors; v++) {
        for (int set = 1; set < sets; set++) held[v] += held[set * vectors + v];
        sums[v] = held[v];
    }
}

SPECIALISED void finish(const float *sums, const float *bias, const uint8_t *mask, long adding,
                        float *y, int width) {
    for (int j = 0; j < width; j += 8) {
        __m256 total = _mm256_load_ps(sums + j);
        if (bias) total += _mm256_loadu_ps(bias + j);
        if (adding) total += _mm256_loadu_ps(y + j);
        if (mask)
            total *= _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)(mask + j))));
        _mm256_storeu_ps(y + j, total);
    }
}

typedef struct {
    const float *x;
    const int32_t *sources; /* (taps, y_pixels): the pixel of x that a tap reads, or -1 */
    const float *weights;   /* (y tiles, x tiles, taps, TILE, width) */
    const float *opposite;  /* the transposed convolution's weights; may be null */
    const float *bias;      /* may be null */
    const uint8_t *mask;    /* shaped like y, and may be null */
    float *y;
    long adding, x_channels, y_channels, y_pixels, taps;
} problem;

/* How many pixels of x, from `*low` on, span those that `count` pixels of y read. */
static long pixels_read(problem work, const int32_t *sources, long count, long *low) {
    int32_t first = INT32_MAX, last = -1;
    for (long tap = 0; tap < work.taps; tap++)
        for (long p = 0; p < count; p++) {
            int32_t source = sources[tap * work.y_pixels + p];
            first = source >= 0 && source < first ? source : first;
            last = source > last ? source : last;
        }
    *low = first;
    return last < 0 ? 0 : last - first + 1;
}

/* Every `step`-th tile from `tile` on, for `count` pixels of y from `first` on. */
SPECIALISED int by_inputs(problem work, long first, long count, long tile, long step, int width) {
    const int32_t *sources = work.sources + first;
    long low, read = pixels_read(work, sources, count, &low), page_count = read / PAGE + 1;
    long x_tiles = work.x_channels / TILE, y_tiles = work.y_channels / width;
    page *pages = malloc(x_tiles * page_count * sizeof(page));
    if (!pages) return 1;
    for (long p = 0; p < read; p++)
        for (long t = 0; t < x_tiles; t++)
            pack(work.x + (low + p) * work.x_channels + t * TILE, p % PAGE,
                 pages + t * page_count + p / PAGE, width);

    /* Memory is slow, so each step of the loop asks for a little of what is needed next: the
     * next block, the next run's inputs, and the places of the results. */
    long blocks = x_tiles * work.taps, block_lines = (TILE * width / LINE + count - 1) / count;
    const float *next = work.x + (low + read) * work.x_channels;
    const float *next_end = next + least(read, count) * work.x_channels;
    long next_lines = (TILE / LINE + y_tiles - 1) / y_tiles;

    float sums[RUN * WIDE] __attribute__((aligned(64)));
    for (; tile < y_tiles; tile += step) {
        long corner = first * work.y_channels + tile * width;
        memset(sums, 0, count * width * sizeof *sums);
        for (long b = 0; b < blocks; b++) {
            const float *block = work.weights + (tile * blocks + b) * TILE * width;
            const page *inputs = pages + b / work.taps * page_count;
            const int32_t *reads = sources + b % work.taps * work.y_pixels;
            const float *ahead = block + TILE * width;
            for (long p = 0; p < count; p++) {
                for (long i = 0; i < block_lines; i++, ahead += LINE)
                    __builtin_prefetch(ahead, 0, 2);
                for (long i = 0; i < next_lines && next < next_end; i++, next += LINE)
                    __builtin_prefetch(next, 0, 2);
                if (b == blocks - 1) {
                    long at = corner + p * work.y_channels;
                    for (int j = 0; j < width; j += LINE) __builtin_prefetch(work.y + at + j, 1, 2);
                    for (int j = 0; j < width && work.mask; j += TILE)
                        __builtin_prefetch(work.mask + at + j, 0, 2);
                }
                long source = (long)reads[p] - low;
                if (source >= 0)
                    accumulate(inputs + source / PAGE, source % PAGE, block,
                               (vector *)(sums + p * width), width);
            }
        }
        for (long p = 0, at = corner; p < count; p++, at += work.y_channels)
            finish(sums + p * width, work.bias ? work.bias + tile * width : NULL,
                   work.mask ? work.mask + at : NULL, work.adding, work.y + at, width);
    }
    free(pages);
    return 0;
}

/* List the open outputs of one tile, for `count` pixels, as `pack` lists nonzero inputs. */
static void list_open(const uint8_t *mask, long stride, long count, uint16_t *open, int *start) {
    int found = start[0] = 0;
    for (long p = 0; p < count; start[++p] = found)
        for (int c = 0; c < TILE; c += 8) {
            __m128i bytes = _mm_loadl_epi64((const __m128i *)(mask + p * stride + c));
            int flags = _mm_movemask_epi8(_mm_cmpgt_epi8(bytes, _mm_setzero_si128()));
            __m128i kept = _mm_cvtepu8_epi16(_mm_loadl_epi64((const __m128i *)positions[flags]));
            _mm_storeu_si128((__m128i *)(open + found), _mm_add_epi16(kept, _mm_set1_epi16(c)));
            found += __builtin_popcount(flags);
        }
}

SPECIALISED void multiply(const vector *x, const uint16_t *open, int count, const float *block,
                          vector *sums, int width) {
    int vectors = width / LANES;
    vector held[HELD];
    for (int v = 0; v < vectors; v++) held[v] = x[v];
    for (int i = 0; i < count; i++) {
        const vector *row = (const vector *)(block + open[i] * width);
        __asm__("" : "+r"(row));
        vector parts[CHAINS];
        for (int v = 0; v < CHAINS; v++) parts[v] = held[v] * row[v];
        parts[0] += sums[i];
        for (int v = CHAINS; v < vectors; v++) parts[v % CHAINS] += held[v] * row[v];
        for (int v = 1; v < CHAINS; v++) parts[0] += parts[v];
        sums[i] = parts[0];
    }
}

static inline float total_of(const vector *parts) {
    __m128 sum = {0};
    for (int lane = 0; lane < LANES; lane += 4) sum += _mm_loadu_ps((const float *)parts + lane);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

/* Where the b-th block that leads to a tile of y lies among the transposed convolution's. */
static inline long place(long b, long tile, long y_tiles, long taps) {
    return (b / taps * y_tiles + tile) * taps + b % taps;
}

/* As `by_inputs`, for the open outputs alone. Here `width` is that of the input's tiles. */
SPECIALISED int by_outputs(problem work, long first, long count, long tile, long step, int width) {
    const int32_t *sources = work.sources + first;
    long low, read = pixels_read(work, sources, count, &low);
    long x_tiles = work.x_channels / width, y_tiles = work.y_channels / TILE;
    long floats = count * TILE * LANES + read * work.x_channels;
    vector *sums = aligned_alloc(64, floats * sizeof(float));
    if (!sums) return 1;
    float *tiled = (float *)(sums + count * TILE);
    for (long p = 0; p < read; p++)
        for (long t = 0; t < x_tiles; t++)
            memcpy(tiled + (t * read + p) * width, work.x + (low + p) * work.x_channels + t * width,
                   width * sizeof(float));

    long blocks = x_tiles * work.taps, block_lines = (TILE * width / LINE + count - 1) / count;
    uint16_t open[RUN * TILE + 8];
    int start[RUN + 1];
    for (; tile < y_tiles; tile += step) {
        long corner = first * work.y_channels + tile * TILE;
        list_open(work.mask + corner, work.y_channels, count, open, start);
        memset(sums, 0, start[count] * sizeof *sums);
        for (long b = 0; b < blocks; b++) {
            const float *block = work.opposite + place(b, tile, y_tiles, work.taps) * TILE * width;
            const float *inputs = tiled + b / work.taps * read * width;
            const int32_t *reads = sources + b % work.taps * work.y_pixels;
            long next = b + 1 < blocks ? place(b + 1, tile, y_tiles, work.taps)
                                       : place(0, tile + step, y_tiles, work.taps);
            const float *ahead = work.opposite + next * TILE * width;
            for (long p = 0; p < count; p++) {
                for (long i = 0; i < block_lines; i++, ahead += LINE)
                    __builtin_prefetch(ahead, 0, 2);
                if (b == blocks - 1)
                    for (int j = 0; j < TILE; j += LINE)
                        __builtin_prefetch(work.y + corner + p * work.y_channels + j, 1, 2);
                if (reads[p] >= 0)
                    multiply((const vector *)(inputs + (reads[p] - low) * width), open + start[p],
                             start[p + 1] - start[p], block, sums + start[p], width);
            }
        }
        for (long p = 0, at = corner; p < count; p++, at += work.y_channels) {
            float totals[TILE] __attribute__((aligned(64))) = {0};
            for (int i = start[p]; i < start[p + 1]; i++) totals[open[i]] = total_of(sums + i);
            finish(totals, NULL, work.mask + at, work.adding, work.y + at, TILE);
        }
    }
    free(sums);
    return 0;
}

/* Whether `by_outputs` has less to do, by a sample of the input and the mask. */
static int has_fewer_outputs(problem work, long x_values) {
    long inputs = 0, outputs = 0, y_values = work.y_pixels * work.y_channels;
    for (long i = 0; i < SAMPLE; i++) {
        inputs += work.x[i * 1000003 % x_values] != 0;
        outputs += work.mask[i * 1000003 % y_values];
    }
    long blocks = work.x_channels / TILE * work.taps; /* adding up a sum's lanes costs two more */
    return outputs * (blocks + 2) < inputs * blocks;
}

/* y = mask ⊙ (the convolution of x + bias + y if `adding`). Returns nonzero if memory ran out. */
int convolve(const float *x, const int32_t *sources, const float *weights, const float *opposite,
             const float *bias, const uint8_t *mask, float *y, long adding, long x_channels,
             long y_channels, long x_pixels, long y_pixels, long taps, long threads) {
    problem work = {x, sources, weights, opposite, bias, mask, y,
                    adding, x_channels, y_channels, y_pixels, taps};
    int is_by_outputs = opposite && has_fewer_outputs(work, x_pixels * x_channels);
    int is_wide = (is_by_outputs ? x_channels : y_channels) % WIDE == 0;
    long tiles = y_channels / (is_wide && !is_by_outputs ? WIDE : TILE);
    long runs = (y_pixels + RUN - 1) / RUN;
    /* Where runs are too few to keep the threads busy, several share a run's tiles. */
    long shares = runs % threads && runs < 4 * threads ? least(threads, tiles) : 1;
    int failed = 0;
#pragma omp parallel for num_threads(threads) reduction(| : failed)
    for (long task = 0; task < runs * shares; task++) {
        long first = task / shares * y_pixels / runs, tile = task % shares;
        long count = (task / shares + 1) * y_pixels / runs - first;
        if (is_by_outputs)
            failed |= is_wide ? by_outputs(work, first, count, tile, shares, WIDE)
                              : by_outputs(work, first, count, tile, shares, TILE);
        else
            failed |= is_wide ? by_inputs(work, first, count, tile, shares, WIDE)
                              : by_inputs(work, first, count, tile, shares, TILE);
    }
    return failed;
}
