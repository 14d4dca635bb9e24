#include "engine/prefill_images.h"

#include "base/log.h"
#include "base/macros.h"

/* M-RoPE. Text counts up on all three axes together. An image that starts at p has (p, p + row, p + column), and the
 * text after it goes on from p plus the image's longer side. */
static bool list_positions(rf_prefill_images *images, rf_error *err)
{
    int n_listed = rf_prompt_image_end(&images->items[images->n - 1]), n_done = 0, p = 0;
    int32_t(*listed)[RF_ROPE_AXES] = rf_alloc(n_listed, sizeof *listed, err);
    if (!listed)
        return false;
    for (const rf_prompt_image *image = images->items; image < images->items + images->n; image++) {
        for (; n_done < image->first_token; n_done++, p++)
            listed[n_done][0] = listed[n_done][1] = listed[n_done][2] = p;
        for (int i = 0; i < rf_grid_tokens(image->grid); i++, n_done++) {
            listed[n_done][0] = p;
            listed[n_done][1] = p + i / image->grid.n_cols;
            listed[n_done][2] = p + i % image->grid.n_cols;
        }
        p += RF_MAX(image->grid.n_rows, image->grid.n_cols);
    }
    images->rope = (rf_rope_positions){listed[0], n_listed, .shift = p - n_listed};
    return true;
}

bool rf_prefill_images_init(rf_prefill_images *images, const rf_prompt_image *items, int n, const rf_tokens *tokens,
                            bool may_encode, rf_error *err)
{
    *images = (rf_prefill_images){0};
    if (!n)
        return true;
    images->items = rf_alloc(n, sizeof *images->items, err);
    images->pixels = rf_alloc(n, sizeof *images->pixels, err);
    if (!images->items || !images->pixels)
        return false;
    for (int at = 0; images->n < n; images->n++) {
        rf_prompt_image *image = &images->items[images->n];
        while (!rf_is_image_token(tokens->items[at]))
            at++;
        *image = items[images->n];
        image->first_token = at;
        if (!may_encode)
            image->image = (rf_image){0};
        at = rf_prompt_image_end(image);
    }
    return list_positions(images, err);
}

static bool decode(rf_prefill_images *images, int i, const rf_image_spec *spec, rf_error *err)
{
    const rf_prompt_image *image = &images->items[i];
    if (!image->image.codec)
        return rf_fail(err, RF_ERR_CANCELLED, "the encoding of one of its images is no longer kept");
    int width = image->grid.n_cols * spec->token_pixels, height = image->grid.n_rows * spec->token_pixels;
    rf_error problem;
    if (rf_image_read(&image->image, width, height, &images->pixels[i], &problem))
        return true;
    if (problem.code != RF_ERR_INPUT || !image->may_be_blank) {
        *err = problem;
        return false;
    }
    rf_warn("the model sees a blank picture, since %s", problem.message);
    images->has_new_blank = true;
    images->pixels[i] = (rf_pixels){rf_alloc((size_t)width * height, 3, err), width, height};
    return images->pixels[i].rgb != NULL;
}

/* The index of the first image that ends after `position`, or else `n`. */
static int next_image(const rf_prefill_images *images, int position)
{
    int i = 0;
    while (i < images->n && rf_prompt_image_end(&images->items[i]) <= position)
        i++;
    return i;
}

bool rf_prefill_images_decode_ahead(rf_prefill_images *images, const rf_image_spec *spec, int n_cached, rf_error *err)
{
    size_t n_bytes = 0;
    for (int i = next_image(images, n_cached); i < images->n; i++) {
        n_bytes += (size_t)rf_grid_tokens(images->items[i].grid) * spec->token_pixels * spec->token_pixels * 3;
        if (n_bytes > RF_DECODED_AHEAD_BYTES)
            break;
        if (!decode(images, i, spec, err))
            return false;
    }
    return true;
}

static void let_go(rf_prefill_images *images)
{
    rf_image_encoder_release(images->encoder, images->held);
    images->held = NULL;
}

void rf_prefill_images_free(rf_prefill_images *images)
{
    let_go(images);
    for (int i = 0; i < images->n; i++)
        free(images->pixels[i].rgb);
    free(images->items);
    free(images->pixels);
    free((void *)images->rope.listed);
    *images = (rf_prefill_images){0};
}

static bool hold(rf_prefill_images *images, int i, rf_tenant tenant, rf_error *err)
{
    rf_image_encoder *encoder = images->encoder;
    images->held_index = i;
    images->held = rf_image_encoder_find(encoder, tenant, &images->items[i]);
    images->has_started_held = !images->held;
    if (images->held)
        free(images->pixels[i].rgb);
    else if (images->pixels[i].rgb || decode(images, i, &encoder->vision->spec, err))
        images->held = rf_image_encoder_start(encoder, tenant, &images->items[i], images->pixels[i], err);
    images->pixels[i] = (rf_pixels){0};
    return images->held != NULL;
}

bool rf_prefill_images_reach(rf_prefill_images *images, rf_image_encoder *encoder, rf_tenant tenant, int position,
                             int max_rows, rf_error *err)
{
    int i = next_image(images, position);
    images->encoder = encoder;
    if (images->held_index != i)
        let_go(images);
    bool is_needed = i < images->n && max_rows && images->items[i].first_token < position + max_rows;
    if (!images->held && is_needed && !hold(images, i, tenant, err))
        return false;
    if (!images->held || !images->held->is_done)
        return true;
    if (images->held->failure.code) {
        *err = images->held->failure;
        return false;
    }
    if (images->has_started_held) {
        images->has_started_held = false;
        images->n_encoded++;
        images->encode_ms += images->held->encode_ms;
    }
    return true;
}

int rf_prefill_images_fit(const rf_prefill_images *images, int position, int n_rows)
{
    int i = images->held ? images->held_index + 1 : next_image(images, position);
    return i < images->n ? RF_MIN(n_rows, images->items[i].first_token - position) : n_rows;
}

const float *rf_prefill_images_rows(const rf_prefill_images *images, int position)
{
    if (!images->held)
        return NULL;
    size_t n_passed = RF_MAX(position - images->items[images->held_index].first_token, 0);
    return images->held->rows + n_passed * images->encoder->vision->config.output_size;
}
