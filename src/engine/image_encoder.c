#include "engine/image_encoder.h"

#include "base/log.h"
#include "base/macros.h"
#include "engine/memory_plan.h"
#include "os/clock.h"

#define KEPT_BYTES (256 * RF_MIB) /* of embeddings that no prompt is using */

/* Only for the order of the tasks, and only until the first step has been timed. */
static const double GPU_FLOPS_PER_MS = 5e10, CPU_FLOPS_PER_MS = 2e8;

typedef struct rf_encoder_task {
    rf_task task;
    rf_image_encoder *encoder;
    rf_image_embedding *embedding;
    rf_encoder_room room;
    rf_pixels pixels;
    rf_vision_pass *pass;
} encoding;

static rf_backend *backend_of(const rf_image_encoder *encoder)
{
    return encoder->vision->model->weights.be;
}

/* A CPU would gain nothing by keeping the weights, since loading them is a small part of its work. */
static rf_encoder_room room_of(const rf_image_encoder *encoder)
{
    rf_backend *be = backend_of(encoder);
    rf_vision_bytes bytes = rf_vision_bytes_on(encoder->vision, be);
    if (encoder->has_run_short || encoder->memory->spare_bytes < bytes.pass_bytes)
        return RF_ENCODER_BORROWS;
    bool fit_weights = encoder->memory->spare_bytes >= 2 * (bytes.pass_bytes + bytes.weight_bytes);
    return be->on_gpu && fit_weights ? RF_ENCODER_STAYS : RF_ENCODER_STREAMS;
}

static bool start_pass(encoding *e, rf_error *err)
{
    rf_image_encoder *encoder = e->encoder;
    if (e->room == RF_ENCODER_STAYS && !encoder->weights) {
        encoder->weights = rf_vision_weights_new(encoder->vision, backend_of(encoder), err);
        if (!encoder->weights)
            return false;
    }
    if (e->room == RF_ENCODER_BORROWS)
        rf_runner_trim(encoder->runner);
    encoder->has_scratch = e->room == RF_ENCODER_BORROWS;
    e->pass =
        rf_vision_pass_new(encoder->vision, backend_of(encoder), encoder->weights, &e->pixels, e->embedding->rows, err);
    return e->pass != NULL;
}

/* Another program may have taken the memory that the plan left free. The next step then starts again with less. Only
 * an encoding that runs alone can do so. */
static bool fall_back(encoding *e, rf_error *err)
{
    rf_image_encoder *encoder = e->encoder;
    if (err->code != RF_ERR_MEMORY)
        return false;
    if (e->room == RF_ENCODER_BORROWS || !e->task.runs_alone)
        return rf_fail(err, RF_ERR_MEMORY,
                       "out of memory for the vision encoder; lower --image-max-tokens or --context");
    rf_warn("the GPU has less free memory than was planned, so the vision encoder now runs in the model's scratch");
    rf_vision_pass_free(e->pass);
    rf_vision_weights_free(encoder->weights);
    e->pass = NULL;
    encoder->weights = NULL;
    encoder->has_run_short = true;
    e->room = RF_ENCODER_BORROWS;
    return true;
}

static bool begin_encoding(rf_task *task, rf_error *err)
{
    (void)err;
    encoding *e = (encoding *)task;
    e->room = room_of(e->encoder); /* it may have changed while the task waited */
    return true;
}

static bool step_encoding(rf_task *task, rf_error *err)
{
    encoding *e = (encoding *)task;
    double start_ms = rf_now_ms(), share_done = 0;
    bool ok = (e->pass || start_pass(e, err)) && rf_vision_pass_step(e->pass, &share_done, err);
    e->embedding->share_done = task->share_done = ok ? share_done : 0;
    e->embedding->encode_ms += rf_now_ms() - start_ms;
    return ok || fall_back(e, err);
}

static void end_encoding(rf_task *task)
{
    encoding *e = (encoding *)task;
    rf_vision_pass_free(e->pass);
    if (e->room == RF_ENCODER_BORROWS)
        rf_runner_trim(e->encoder->runner); /* the workspace has grown to the encoder's needs */
    e->encoder->has_scratch = false;
}

static void on_encoded(rf_task *task, const rf_error *error)
{
    encoding *e = (encoding *)task;
    e->embedding->is_done = true;
    e->embedding->encoding = NULL;
    if (error)
        e->embedding->failure = *error;
    free(e->pixels.rgb);
    free(e);
}

/* Frees the embeddings without users that have failed, or that are beyond the most recent `n_kept_bytes`. */
static void evict(rf_image_encoder *encoder, size_t n_kept_bytes)
{
    size_t n_bytes = 0;
    for (rf_image_embedding **link = &encoder->embeddings; *link;) {
        rf_image_embedding *embedding = *link;
        if (!embedding->n_users && !embedding->failure.code)
            n_bytes += embedding->n_bytes;
        if (embedding->n_users || (!embedding->failure.code && n_bytes <= n_kept_bytes)) {
            link = &embedding->next;
            continue;
        }
        *link = embedding->next;
        free(embedding->rows);
        free(embedding);
    }
}

static rf_image_embedding *put_first(rf_image_encoder *encoder, rf_image_embedding *embedding)
{
    embedding->next = encoder->embeddings;
    encoder->embeddings = embedding;
    embedding->n_users++;
    return embedding;
}

rf_image_embedding *rf_image_encoder_find(rf_image_encoder *encoder, rf_tenant tenant, const rf_prompt_image *image)
{
    for (rf_image_embedding **link = &encoder->embeddings; *link; link = &(*link)->next) {
        rf_image_embedding *embedding = *link;
        bool is_same =
            rf_tenant_equal(embedding->tenant, tenant) && !memcmp(embedding->key, image->key, sizeof image->key);
        if (is_same && !embedding->failure.code) {
            *link = embedding->next;
            return put_first(encoder, embedding);
        }
    }
    return NULL;
}

rf_image_embedding *rf_image_encoder_start(rf_image_encoder *encoder, rf_tenant tenant, const rf_prompt_image *image,
                                           rf_pixels pixels, rf_error *err)
{
    int n_tokens = rf_grid_tokens(image->grid);
    size_t n_bytes = (size_t)n_tokens * encoder->vision->config.output_size * sizeof(float);
    rf_image_embedding *embedding = rf_alloc(1, sizeof *embedding, err);
    float *rows = rf_alloc(1, n_bytes, err);
    encoding *e = rf_alloc(1, sizeof *e, err);
    if (embedding && rows && e) {
        bool on_gpu = backend_of(encoder)->on_gpu;
        *embedding = (rf_image_embedding){.rows = rows, .tenant = tenant, .n_bytes = n_bytes, .encoding = e};
        memcpy(embedding->key, image->key, sizeof image->key);
        *e = (encoding){.encoder = encoder, .embedding = embedding, .room = room_of(encoder), .pixels = pixels};
        e->task = (rf_task){
            .begin = begin_encoding,
            .step = step_encoding,
            .end = end_encoding,
            .expected_ms = rf_vision_flops(encoder->vision, n_tokens) / (on_gpu ? GPU_FLOPS_PER_MS : CPU_FLOPS_PER_MS),
            .runs_alone = on_gpu || e->room == RF_ENCODER_BORROWS,
        };
        if (rf_task_queue_post(encoder->tasks, &e->task, on_encoded, err))
            return put_first(encoder, embedding);
    }
    free(pixels.rgb);
    free(embedding);
    free(rows);
    free(e);
    return NULL;
}

void rf_image_encoder_release(rf_image_encoder *encoder, rf_image_embedding *embedding)
{
    if (!embedding || --embedding->n_users)
        return;
    if (embedding->encoding)
        rf_task_queue_cancel(encoder->tasks, &embedding->encoding->task);
    evict(encoder, KEPT_BYTES);
}

void rf_image_encoder_close(rf_image_encoder *encoder)
{
    evict(encoder, 0);
    rf_vision_weights_free(encoder->weights);
    encoder->weights = NULL;
}
