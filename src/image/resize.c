/* resize.c: bicubic resampling with antialiasing. Models are trained on Pillow's results, so this has its arithmetic:
 * rows first and then columns, in fixed point, with rounding to 8 bits after each. */
#include <math.h>

#include "base/macros.h"
#include "base/memory.h"
#include "image/codec.h"

enum { FRACTION_BITS = 22, RUN_BYTES = 32 };

/* Keys' cubic convolution kernel, with a = -0.5. */
static double cubic(double x)
{
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Output i is the sum over j < n_taps[i] of weights[i][j] times input first[i] + j. */
typedef struct {
    int max_taps;
    int32_t *first, *n_taps, *weights; /* one allocation, which starts at `first` */
} filter;

static bool make_filter(filter *f, int n_in, int n_out, rf_error *err)
{
    double scale = (double)n_in / n_out, stretch = fmax(scale, 1), radius = n_in == n_out ? 0.5 : 2 * stretch;
    f->max_taps = 2 * (int)ceil(radius) + 1;
    f->first = rf_alloc((size_t)n_out * (2 + f->max_taps), sizeof(int32_t), err);
    if (!f->first)
        return false;
    f->n_taps = f->first + n_out;
    f->weights = f->n_taps + n_out;
    for (int i = 0; i < n_out; i++) {
        double centre = (i + 0.5) * scale, total = 0;
        int first = RF_MAX((int)(centre - radius + 0.5), 0), end = RF_MIN((int)(centre + radius + 0.5), n_in);
        for (int j = first; j < end; j++)
            total += cubic((j - centre + 0.5) / stretch);
        for (int j = first; j < end; j++)
            f->weights[(size_t)i * f->max_taps + j - first] =
                (int32_t)lround(cubic((j - centre + 0.5) / stretch) / total * (1 << FRACTION_BITS));
        f->first[i] = first;
        f->n_taps[i] = end - first;
    }
    return true;
}

static uint8_t to_byte(int32_t sum)
{
    int32_t value = (sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
    return (uint8_t)(value < 0 ? 0 : RF_MIN(value, 255));
}

/* The stored pixels as they are displayed. */
typedef struct {
    const uint8_t *top_left;
    ptrdiff_t right, down; /* the bytes to the next pixel in each direction */
    int width, height;
} upright_view;

static upright_view view_of(const rf_pixels *stored, int orientation)
{
    static const struct {
        bool starts_right, starts_low, is_transposed;
    } orientations[] = {
        {false, false, false}, {true, false, false}, {true, true, false}, {false, true, false},
        {false, false, true},  {false, true, true},  {true, true, true},  {true, false, true},
    };
    upright_view view = {stored->rgb, 3, 3 * (ptrdiff_t)stored->width, stored->width, stored->height};
    if (orientations[orientation - 1].starts_right) {
        view.top_left += (view.width - 1) * view.right;
        view.right = -view.right;
    }
    if (orientations[orientation - 1].starts_low) {
        view.top_left += (view.height - 1) * view.down;
        view.down = -view.down;
    }
    if (orientations[orientation - 1].is_transposed) {
        RF_SWAP(ptrdiff_t, view.right, view.down);
        RF_SWAP(int, view.width, view.height);
    }
    return view;
}

static void resize_row(uint8_t *out, int width, const uint8_t *in, ptrdiff_t step, const filter *f)
{
    for (int x = 0; x < width; x++) {
        const int32_t *weights = f->weights + (size_t)x * f->max_taps;
        int32_t red = 0, green = 0, blue = 0;
        for (int j = 0; j < f->n_taps[x]; j++) {
            const uint8_t *pixel = in + (f->first[x] + j) * step;
            red += weights[j] * pixel[0];
            green += weights[j] * pixel[1];
            blue += weights[j] * pixel[2];
        }
        out[3 * x] = to_byte(red);
        out[3 * x + 1] = to_byte(green);
        out[3 * x + 2] = to_byte(blue);
    }
}

/* Makes row y. The runs have a fixed length so that the compiler vectorises them; the rows of `in` are padded to it. */
static void blend_rows(uint8_t *out, size_t row_bytes, const uint8_t *in, size_t pitch, const filter *f, int y)
{
    for (size_t at = 0; at < row_bytes; at += RUN_BYTES) {
        int32_t sums[RUN_BYTES] = {0};
        uint8_t run[RUN_BYTES];
        for (int j = 0; j < f->n_taps[y]; j++) {
            const uint8_t *row = in + (f->first[y] + j) * pitch + at;
            int32_t weight = f->weights[(size_t)y * f->max_taps + j];
            for (int i = 0; i < RUN_BYTES; i++)
                sums[i] += weight * row[i];
        }
        for (int i = 0; i < RUN_BYTES; i++)
            run[i] = to_byte(sums[i]);
        memcpy(out + at, run, RF_MIN(row_bytes - at, RUN_BYTES));
    }
}

bool rf_pixels_resize(rf_pixels *to, int width, int height, const rf_pixels *from, int orientation, rf_error *err)
{
    upright_view view = view_of(from, orientation);
    size_t row_bytes = 3 * (size_t)width, pitch = RF_ROUND_UP(row_bytes, RUN_BYTES);
    filter across = {0}, down = {0};
    uint8_t *rows = rf_alloc(view.height, pitch, err);
    bool ok = rows && make_filter(&across, view.width, width, err) && make_filter(&down, view.height, height, err) &&
              rf_pixels_alloc(to, width, height, 3, err);
    for (int y = 0; ok && y < view.height; y++) {
        const uint8_t *row = view.top_left + y * view.down;
        if (view.width == width && view.right == 3)
            memcpy(rows + y * pitch, row, row_bytes);
        else
            resize_row(rows + y * pitch, width, row, view.right, &across);
    }
    for (int y = 0; ok && y < height; y++)
        blend_rows(to->rgb + y * row_bytes, row_bytes, rows, pitch, &down, y);
    free(across.first);
    free(down.first);
    free(rows);
    return ok;
}
