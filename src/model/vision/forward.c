/* forward.c: the vision encoder's forward pass. N is the number of patches, T those of a step, and D the hidden size.
 *
 * Every patch attends to all the others. So a layer makes two sweeps over the image: the first stores all the keys and
 * values, and the second does the rest. Only x and one layer's pages are then as large as the image. */
#include <math.h>

#include "base/macros.h"
#include "model/scratch.h"
#include "model/vision/internal.h"

enum { MAX_STEP_ROWS = 2048 };

typedef struct {
    rf_tensor x;       /* [N, D] */
    rf_tensor h, q, k; /* [T, D]; h also takes the attention's output, and q the values or the merger's hidden layer */
    rf_tensor wide;    /* the patches' pixels, the hidden layer of the FFN, or the merger's output */
    rf_tensor frequencies; /* [1, head_dim / 2] */
    rf_kv kv;
} activations;

struct rf_vision_pass {
    const rf_vision *vision;
    rf_backend *be;
    rf_vision_weights *weights;
    bool owns_weights;
    const rf_pixels *pixels;
    float *out;

    int n_patches, step_rows;
    int sweep, first_row; /* of the next step */
    float *memory;
    activations a;

    rf_arena arena;     /* owns the host's arrays */
    int32_t *pages;     /* 0, 1, 2, ... */
    int32_t *positions; /* [N, RF_ROPE_AXES], after as many zeros; see `attend_and_feed_forward` */
    float *table;       /* the position embeddings */
    float *inputs;      /* [T, D or rf_patch_values] */
};

static int step_rows_of(const rf_vision_config *c, const rf_backend *be, int n_patches)
{
    return RF_MIN(RF_ROUND_UP(RF_MIN(be->prefill_rows, MAX_STEP_ROWS), rf_block_patches(c)), n_patches);
}

/* Lays the activations out in `memory`, which may be NULL, and returns how many floats they take. */
static size_t lay_out(activations *a, float *memory, const rf_vision_config *c, rf_backend *be, int n_patches)
{
    int T = step_rows_of(c, be, n_patches), D = c->hidden_size;
    rf_bump from = {memory, 0};
    a->x = rf_bump_alloc(&from, n_patches, D);
    a->h = rf_bump_alloc(&from, T, D);
    a->q = rf_bump_alloc(&from, T, D);
    a->k = rf_bump_alloc(&from, T, D);
    a->wide = rf_bump_alloc(&from, T, RF_MAX(RF_MAX(c->ffn_size, rf_patch_values(c)), c->output_size));
    a->frequencies = rf_bump_alloc(&from, 1, D / c->n_heads / 2);
    a->kv = (rf_kv){{c->n_heads, D / c->n_heads, RF_KV_F16, RF_KV_F16}, .base = rf_bump_rest(&from)};
    a->kv.page_stride = be->kv_page_bytes(be, a->kv.shape);
    return from.n_floats + RF_CEIL_DIV(n_patches, RF_PAGE_TOKENS) * a->kv.page_stride / sizeof(float);
}

/* One step: a stage's weights, and the patches that it takes. */
typedef struct {
    const rf_vision_pass *pass;
    const rf_vision_config *config;
    rf_backend *be;
    const rf_vision_stage *w;
    rf_tensor x, h; /* [T, D] */
    rf_batch_span span;
} step;

/* h = layer_norm(x) */
static void normalise(const step *s, rf_layer_norm norm)
{
    s->be->copy(s->be, s->h.data, s->x.data, rf_bytes_of(s->x));
    s->be->layer_norm(s->be, s->h, norm.norm, norm.bias);
}

/* x = position embedding + W_patch pixels */
static void embed(step *s)
{
    const rf_vision_pass *p = s->pass;
    rf_tensor patches = {p->a.wide.data, s->x.n_rows, rf_patch_values(s->config)};
    s->be->begin(s->be, &s->span, 1);
    rf_embed_patch_positions(p->inputs, p->table, s->config, p->pixels, p->first_row, s->x.n_rows);
    s->be->upload(s->be, s->x.data, p->inputs, rf_bytes_of(s->x));
    rf_cut_patches(p->inputs, s->config, p->pixels, p->first_row, s->x.n_rows);
    s->be->upload(s->be, patches.data, p->inputs, rf_bytes_of(patches));
    s->be->linear_add(s->be, s->x, patches, s->w->patch);
}

/* The first half of a head's pairs turn with the patch's row, and the second half with its column. */
static rf_attention attention_of(const step *s, int n_heads)
{
    const activations *a = &s->pass->a;
    int head_dim = a->kv.shape.head_dim;
    uint64_t first_half = (UINT64_C(1) << head_dim / 4) - 1;
    rf_rope rope = {head_dim, .frequencies = a->frequencies.data, .row_pairs = first_half,
                    .col_pairs = first_half << head_dim / 4};
    return (rf_attention){n_heads, .causal = false, .rope = rope, .kv = a->kv};
}

static void store_keys_and_values(step *s)
{
    int T = s->x.n_rows;
    rf_tensor k = rf_rows_of(s->pass->a.k, 0, T), v = rf_rows_of(s->pass->a.q, 0, T), no_queries = {k.data, T, 0};
    rf_attention attention = attention_of(s, 0);
    s->be->begin(s->be, &s->span, 1);
    normalise(s, s->w->attention_norm);
    s->be->linear(s->be, (rf_projection[]){{k, s->w->k}, {v, s->w->v}}, 2, s->h, (rf_norm){0});
    s->be->rope_and_store(s->be, no_queries, k, v, &attention);
}

/* x += W_out attend(W_q norm(x));  x += W_down gelu(W_up norm(x))
 * A row sees only up to the end of its span. So the span is moved to the end of the image, with its RoPE positions. */
static void attend_and_feed_forward(step *s)
{
    rf_backend *be = s->be;
    int T = s->x.n_rows, n_moved = s->pass->n_patches - T - s->span.position;
    rf_tensor q = rf_rows_of(s->pass->a.q, 0, T), stored = {q.data, T, 0};
    rf_tensor hidden = {s->pass->a.wide.data, T, s->config->ffn_size};
    rf_attention attention = attention_of(s, s->config->n_heads);
    s->span.position += n_moved;
    s->span.rope.listed -= (ptrdiff_t)n_moved * RF_ROPE_AXES;
    be->begin(be, &s->span, 1);

    normalise(s, s->w->attention_norm);
    be->linear(be, &(rf_projection){q, s->w->q}, 1, s->h, (rf_norm){0});
    be->rope_and_store(be, q, stored, stored, &attention);
    be->attend(be, s->h, q, &attention);
    be->linear_add(be, s->x, s->h, s->w->out);

    normalise(s, s->w->ffn_norm);
    be->linear(be, &(rf_projection){hidden, s->w->up}, 1, s->h, (rf_norm){0});
    be->activate(be, hidden, &(rf_elementwise){.function = RF_FN_GELU_TANH});
    be->linear_add(be, s->x, hidden, s->w->down);
}

/* out = W_down gelu(W_up [norm(x) of a block's patches, side by side]) */
static void merge(step *s)
{
    rf_backend *be = s->be;
    int n_each = rf_block_patches(s->config), n_tokens = s->x.n_rows / n_each;
    rf_tensor blocks = {s->h.data, n_tokens, n_each * s->h.n_cols};
    rf_tensor hidden = {s->pass->a.q.data, n_tokens, blocks.n_cols};
    rf_tensor out = {s->pass->a.wide.data, n_tokens, s->config->output_size};
    be->begin(be, &s->span, 1);
    normalise(s, s->w->ffn_norm);
    be->linear(be, &(rf_projection){hidden, s->w->up}, 1, blocks, (rf_norm){0});
    be->activate(be, hidden, &(rf_elementwise){.function = RF_FN_GELU});
    be->linear(be, &(rf_projection){out, s->w->down}, 1, hidden, (rf_norm){0});
    be->download(be, s->pass->out + (size_t)(s->pass->first_row / n_each) * out.n_cols, out.data, rf_bytes_of(out));
}

bool rf_vision_pass_step(rf_vision_pass *p, double *share_done, rf_error *err)
{
    const rf_vision_config *c = &p->vision->config;
    int n_sweeps = 2 * c->n_layers + 2, T = RF_MIN(p->step_rows, p->n_patches - p->first_row);
    step s = {
        .pass = p,
        .config = c,
        .be = p->be,
        .w = rf_vision_stage_get(p->weights, (p->sweep + 1) / 2, p->owns_weights, err),
        .x = rf_rows_of(p->a.x, p->first_row, T),
        .h = rf_rows_of(p->a.h, 0, T),
        .span = {.n_rows = T,
                 .position = p->first_row,
                 .pages = p->pages,
                 .rope = {p->positions, .n_listed = p->n_patches}},
    };
    if (!s.w)
        return false;
    if (p->sweep == 0)
        embed(&s);
    else if (p->sweep == n_sweeps - 1)
        merge(&s);
    else if (p->sweep % 2)
        store_keys_and_values(&s);
    else
        attend_and_feed_forward(&s);

    p->first_row = (p->first_row + T) % p->n_patches;
    p->sweep += p->first_row == 0;
    *share_done = (p->sweep + (double)p->first_row / p->n_patches) / n_sweeps;
    return p->be->finish(p->be, err);
}

static bool prepare_host_arrays(rf_vision_pass *p, rf_error *err)
{
    const rf_vision_config *c = &p->vision->config;
    const rf_file_tensor *table = rf_vision_position_table(p->vision);
    size_t n_pages = RF_CEIL_DIV(p->n_patches, RF_PAGE_TOKENS), n_positions = (size_t)p->n_patches * RF_ROPE_AXES;
    size_t n_inputs = (size_t)p->step_rows * RF_MAX(c->hidden_size, rf_patch_values(c));
    p->pages = rf_arena_alloc(&p->arena, n_pages + 2 * n_positions, sizeof(int32_t), err);
    p->table = rf_arena_alloc(&p->arena, table->n_values + n_inputs, sizeof(float), err);
    if (!p->pages || !p->table)
        return false;
    p->positions = p->pages + n_pages + n_positions;
    p->inputs = p->table + table->n_values;

    rf_type_get(table->type)->decode(p->table, table->data, table->n_values);
    for (size_t i = 0; i < n_pages; i++)
        p->pages[i] = (int32_t)i;
    for (int patch = 0; patch < p->n_patches; patch++) {
        rf_patch_place place = rf_patch_place_of(c, p->pixels, patch);
        p->positions[patch * RF_ROPE_AXES + 1] = place.row;
        p->positions[patch * RF_ROPE_AXES + 2] = place.col;
    }
    return true;
}

static bool allocate_activations(rf_vision_pass *p, rf_error *err)
{
    const rf_vision_config *c = &p->vision->config;
    p->memory = p->be->alloc(p->be, lay_out(&p->a, NULL, c, p->be, p->n_patches) * sizeof(float), err);
    if (!p->memory)
        return false;
    lay_out(&p->a, p->memory, c, p->be, p->n_patches);
    float frequencies[RF_MAX_HEAD_DIM / 2];
    int n_each = p->a.frequencies.n_cols / 2;
    for (int i = 0; i < n_each; i++)
        frequencies[i] = frequencies[n_each + i] = (float)pow(c->rope_theta, -(double)i / n_each);
    p->be->upload(p->be, p->a.frequencies.data, frequencies, rf_bytes_of(p->a.frequencies));
    return p->be->finish(p->be, err);
}

rf_vision_pass *rf_vision_pass_new(const rf_vision *vision, rf_backend *be, rf_vision_weights *kept,
                                   const rf_pixels *pixels, float *out, rf_error *err)
{
    rf_vision_pass *p = rf_alloc(1, sizeof *p, err);
    if (!p)
        return NULL;
    int side = vision->config.patch_size, n_patches = (pixels->width / side) * (pixels->height / side);
    *p = (rf_vision_pass){vision, be,        kept ? kept : rf_vision_weights_new(vision, be, err),     !kept, pixels,
                          out,    n_patches, .step_rows = step_rows_of(&vision->config, be, n_patches)};
    if (p->weights && prepare_host_arrays(p, err) && allocate_activations(p, err))
        return p;
    rf_vision_pass_free(p);
    return NULL;
}

void rf_vision_pass_free(rf_vision_pass *pass)
{
    if (!pass)
        return;
    if (pass->owns_weights)
        rf_vision_weights_free(pass->weights);
    pass->be->free(pass->be, pass->memory);
    rf_arena_free(&pass->arena);
    free(pass);
}

rf_vision_bytes rf_vision_bytes_on(const rf_vision *vision, rf_backend *be)
{
    bool is_open = vision->state == RF_VISION_OPEN;
    rf_vision_config c = is_open ? vision->config : rf_usual_vision_config;
    c.output_size = vision->model->config.hidden_size;
    int n_patches = (is_open ? vision->spec.max_tokens : vision->max_tokens) * rf_block_patches(&c);
    rf_vision_bytes bytes = {0};
    for (int stage = 0; stage < c.n_layers + 2; stage++) {
        size_t stage_bytes = rf_vision_stage_bytes(&c, be, stage);
        bytes.weight_bytes += stage_bytes;
        bytes.pass_bytes = RF_MAX(bytes.pass_bytes, stage_bytes);
    }
    int widest = RF_MAX(RF_MAX(c.ffn_size, rf_patch_values(&c)), rf_block_patches(&c) * c.hidden_size);
    rf_max_shapes shapes = {
        .n_rows = step_rows_of(&c, be, n_patches),
        .hidden_size = widest,
        .matrix_values = (size_t)widest * RF_MAX(widest, c.output_size),
        .n_heads = c.n_heads,
        .n_kv_heads = c.n_heads,
        .head_dim = c.hidden_size / c.n_heads,
        .n_context = n_patches,
        .gqa_group = 1,
    };
    bytes.pass_bytes +=
        lay_out(&(activations){0}, NULL, &c, be, n_patches) * sizeof(float) + be->workspace_bytes(be, &shapes);
    return bytes;
}

double rf_vision_flops(const rf_vision *vision, int n_tokens)
{
    const rf_vision_config *c = &vision->config;
    double N = (double)n_tokens * rf_block_patches(c), D = c->hidden_size;
    return 4 * c->n_layers * N * D * (2 * D + c->ffn_size + N);
}
