/* weights.c: the vision encoder's tensors. One walk over a stage's serves both to check them and to load them. */
#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/macros.h"
#include "model/vision/internal.h"

enum { VECTOR_ALIGNMENT = 256 / sizeof(float), SAMPLE_BYTES = 4096, MAX_TABLE_SIDE = 1024 };

struct rf_vision_weights {
    const rf_vision *vision;
    rf_backend *be;
    rf_vision_stage stages[]; /* one is loaded if it has `vectors` */
};

typedef struct {
    const rf_vision *vision;
    int layer;            /* or -1 */
    rf_backend *be;       /* NULL if it only checks */
    float *free_vectors;  /* the rest of the stage's `vectors` */
    uint64_t fingerprint; /* of the tensors so far, if it only checks */
    rf_type widest_type;
    rf_error *err; /* once it is set, every further load does nothing */
} loader;

/* What a tensor is called in safetensors and in GGUF, after any layer's prefix and before ".weight" or ".bias". */
typedef struct {
    const char *hf, *gguf;
} names;

typedef struct {
    char text[96];
} tensor_name;

static tensor_name name_of(const rf_vision *vision, int layer, names name, const char *suffix)
{
    tensor_name full;
    if (vision->prefix && layer >= 0)
        snprintf(full.text, sizeof full.text, "%sblocks.%d.%s.%s", vision->prefix, layer, name.hf, suffix);
    else if (vision->prefix)
        snprintf(full.text, sizeof full.text, "%s%s.%s", vision->prefix, name.hf, suffix);
    else if (layer >= 0)
        snprintf(full.text, sizeof full.text, "v.blk.%d.%s.%s", layer, name.gguf, suffix);
    else
        snprintf(full.text, sizeof full.text, "%s.%s", name.gguf, suffix);
    return full;
}

static const names table_names = {"pos_embed", "v.position_embd"};

const rf_file_tensor *rf_vision_position_table(const rf_vision *vision)
{
    return rf_tensor_file_find(&vision->tensor_file, name_of(vision, -1, table_names, "weight").text);
}

static const rf_file_tensor *find(loader *l, names name, const char *suffix, const int *shape, int n_dims)
{
    if (l->err->code)
        return NULL;
    tensor_name full = name_of(l->vision, l->layer, name, suffix);
    const rf_file_tensor *tensor = rf_tensor_file_get(&l->vision->tensor_file, full.text, shape, n_dims, l->err);
    if (tensor && shape[n_dims - 1] % rf_type_get(tensor->type)->block_values) {
        rf_error_set(l->err, RF_ERR_INPUT, "the rows of %s split its blocks; " RF_DOWNLOAD_AGAIN, full.text);
        return NULL;
    }
    if (tensor && !l->be)
        l->fingerprint = XXH3_64bits_withSeed(tensor->data, RF_MIN(tensor->n_bytes, SAMPLE_BYTES), l->fingerprint);
    return tensor;
}

/* The tensor as floats in host memory, which the caller frees. NULL unless loading. */
static float *decode(loader *l, const rf_file_tensor *tensor)
{
    float *values = tensor && l->be ? rf_alloc(tensor->n_values, sizeof *values, l->err) : NULL;
    if (values)
        rf_type_get(tensor->type)->decode(values, tensor->data, tensor->n_values);
    return values;
}

/* Splits a vector into `n_parts` equal ones on the back end. */
static void load_vectors(loader *l, const float **parts, int n_parts, names name, const char *suffix, int n_each)
{
    float *values = decode(l, find(l, name, suffix, (int[]){n_parts * n_each}, 1));
    for (int i = 0; values && i < n_parts; i++) {
        parts[i] = l->free_vectors;
        l->be->upload(l->be, l->free_vectors, values + (size_t)i * n_each, n_each * sizeof *values);
        l->free_vectors += RF_ROUND_UP(n_each, VECTOR_ALIGNMENT);
    }
    free(values);
}

static rf_layer_norm load_norm(loader *l, names name)
{
    rf_layer_norm norm = {.norm.eps = l->vision->config.norm_eps};
    load_vectors(l, &norm.norm.weight, 1, name, "weight", l->vision->config.hidden_size);
    load_vectors(l, &norm.bias, 1, name, "bias", l->vision->config.hidden_size);
    return norm;
}

/* Splits a fused projection by rows into `n_parts`, which is at most 3. */
static void load_linears(loader *l, rf_linear *const *parts, int n_parts, names name, int n_rows, int n_cols)
{
    const float *biases[3] = {0};
    load_vectors(l, biases, n_parts, name, "bias", n_rows);
    const rf_file_tensor *tensor = find(l, name, "weight", (int[]){n_parts * n_rows, n_cols}, 2);
    if (!tensor)
        return;
    if (tensor->type == RF_F32)
        l->widest_type = RF_F32;
    for (int i = 0; l->be && !l->err->code && i < n_parts; i++) {
        rf_matrix matrix = {tensor->type,      1, n_rows, n_cols, tensor->data + i * (tensor->n_bytes / n_parts),
                            .persistent = true};
        *parts[i] = (rf_linear){l->be->weight_load(l->be, &matrix, l->err), .bias = biases[i]};
    }
}

static void load_linear(loader *l, rf_linear *linear, names name, int n_rows, int n_cols)
{
    load_linears(l, &linear, 1, name, n_rows, n_cols);
}

/* sums [n_kernels, area] += the tensor [n_kernels, n_frames, area], summed over its frames. */
static void add_frames(loader *l, float *sums, const rf_file_tensor *tensor, size_t n_frames, size_t area)
{
    float *values = decode(l, tensor);
    for (size_t run = 0; sums && values && run < tensor->n_values / area; run++)
        for (size_t i = 0; i < area; i++)
            sums[run / n_frames * area + i] += values[run * area + i];
    free(values);
}

/* Every frame of an image is the same, so the kernels of the frames are added up. GGUF has a tensor for each. */
static void load_patch_embedding(loader *l, rf_vision_stage *stage)
{
    const rf_vision_config *c = &l->vision->config;
    const names name = {"patch_embed.proj", "v.patch_embd"};
    int D = c->hidden_size, side = c->patch_size, area = side * side;
    load_vectors(l, &stage->patch.bias, 1, name, "bias", D);
    float *sums = l->be && !l->err->code ? rf_alloc((size_t)D * rf_patch_values(c), sizeof *sums, l->err) : NULL;
    if (l->vision->prefix) {
        add_frames(l, sums, find(l, name, "weight", (int[]){D, 3, c->n_frames, side, side}, 5), c->n_frames, area);
    } else {
        add_frames(l, sums, find(l, name, "weight", (int[]){D, 3, side, side}, 4), 1, area);
        add_frames(l, sums, find(l, name, "weight.1", (int[]){D, 3, side, side}, 4), 1, area);
    }
    if (sums && !l->err->code)
        stage->patch.weight =
            l->be->weight_load(l->be, &(rf_matrix){RF_F32, 1, D, rf_patch_values(c), .data = sums}, l->err);
    free(sums);
}

static void load_stage(loader *l, rf_vision_stage *w, int stage)
{
    const rf_vision_config *c = &l->vision->config;
    int D = c->hidden_size, merged_size = rf_block_patches(c) * D;
    l->layer = -1;
    if (stage == 0) {
        load_patch_embedding(l, w);
    } else if (stage > c->n_layers) {
        w->ffn_norm = load_norm(l, (names){"merger.norm", "v.post_ln"});
        load_linear(l, &w->up, (names){"merger.linear_fc1", "mm.0"}, merged_size, merged_size);
        load_linear(l, &w->down, (names){"merger.linear_fc2", "mm.2"}, c->output_size, merged_size);
    } else {
        l->layer = stage - 1;
        w->attention_norm = load_norm(l, (names){"norm1", "ln1"});
        load_linears(l, (rf_linear *[]){&w->q, &w->k, &w->v}, 3, (names){"attn.qkv", "attn_qkv"}, D, D);
        load_linear(l, &w->out, (names){"attn.proj", "attn_out"}, D, D);
        w->ffn_norm = load_norm(l, (names){"norm2", "ln2"});
        load_linear(l, &w->up, (names){"mlp.linear_fc1", "ffn_up"}, c->ffn_size, D);
        load_linear(l, &w->down, (names){"mlp.linear_fc2", "ffn_down"}, D, c->ffn_size);
    }
}

/* Enough for any stage: nine vectors of D, the hidden layer of an MLP, and the output. */
static size_t vector_bytes(const rf_vision_config *c)
{
    size_t widest = RF_MAX(c->ffn_size, rf_block_patches(c) * c->hidden_size);
    return (9 * (size_t)c->hidden_size + widest + c->output_size + 11 * VECTOR_ALIGNMENT) * sizeof(float);
}

static size_t matrix_bytes(rf_backend *be, rf_type type, int n_rows, int n_cols)
{
    return be->weight_bytes(be, &(rf_matrix){type, 1, n_rows, .n_cols = n_cols});
}

size_t rf_vision_stage_bytes(const rf_vision_config *c, rf_backend *be, int stage)
{
    rf_type type = c->widest_type;
    int D = c->hidden_size, merged_size = rf_block_patches(c) * D;
    if (stage == 0)
        return vector_bytes(c) + matrix_bytes(be, RF_F32, D, rf_patch_values(c));
    if (stage > c->n_layers)
        return vector_bytes(c) + matrix_bytes(be, type, merged_size, merged_size) +
               matrix_bytes(be, type, c->output_size, merged_size);
    return vector_bytes(c) + 4 * matrix_bytes(be, type, D, D) + matrix_bytes(be, type, c->ffn_size, D) +
           matrix_bytes(be, type, D, c->ffn_size);
}

/* The fingerprint also covers the language model's M-RoPE, which the model's own leaves out. */
bool rf_vision_check_tensors(rf_vision *vision, rf_error *err)
{
    rf_vision_config *c = &vision->config;
    const rf_file_tensor *table = rf_vision_position_table(vision);
    size_t n_positions = table ? table->n_values / c->hidden_size : 1;
    c->table_side = (int)fmin(fmax(round(sqrt((double)n_positions)), 1), MAX_TABLE_SIDE);

    const rf_model_config *model = &vision->model->config;
    const float settings[] = {(float)c->n_heads,
                              c->norm_eps,
                              c->rope_theta,
                              c->mean[0],
                              c->mean[1],
                              c->mean[2],
                              c->deviation[0],
                              c->deviation[1],
                              c->deviation[2],
                              (float)model->rope_row_pairs,
                              (float)model->rope_col_pairs};
    err->code = RF_OK;
    loader checker = {vision, -1, .fingerprint = XXH3_64bits(settings, sizeof settings), .widest_type = RF_F16,
                      .err = err};
    find(&checker, table_names, "weight", (int[]){c->table_side * c->table_side, c->hidden_size}, 2);
    for (int stage = 0; stage < c->n_layers + 2; stage++)
        load_stage(&checker, &(rf_vision_stage){0}, stage);
    vision->spec.fingerprint = checker.fingerprint;
    c->widest_type = checker.widest_type;
    return !err->code;
}

static void free_stage(rf_backend *be, rf_vision_stage *w)
{
    const rf_linear linears[] = {w->patch, w->q, w->k, w->v, w->out, w->up, w->down};
    for (size_t i = 0; i < RF_COUNT(linears); i++)
        be->weight_free(be, (rf_weight *)linears[i].weight);
    be->free(be, w->vectors);
    *w = (rf_vision_stage){0};
}

static void free_stages(rf_vision_weights *weights)
{
    for (int stage = 0; stage < weights->vision->config.n_layers + 2; stage++)
        if (weights->stages[stage].vectors)
            free_stage(weights->be, &weights->stages[stage]);
}

const rf_vision_stage *rf_vision_stage_get(rf_vision_weights *weights, int stage, bool is_alone, rf_error *err)
{
    rf_backend *be = weights->be;
    rf_vision_stage *w = &weights->stages[stage];
    if (w->vectors)
        return w;
    if (is_alone)
        free_stages(weights);
    w->vectors = be->alloc(be, vector_bytes(&weights->vision->config), err);
    if (!w->vectors)
        return NULL;
    err->code = RF_OK;
    load_stage(&(loader){weights->vision, .be = be, .free_vectors = w->vectors, .err = err}, w, stage);
    rf_error ignored;
    if (be->finish(be, err->code ? &ignored : err) && !err->code)
        return w;
    free_stage(be, w);
    return NULL;
}

rf_vision_weights *rf_vision_weights_new(const rf_vision *vision, rf_backend *be, rf_error *err)
{
    rf_vision_weights *weights =
        rf_alloc(1, sizeof *weights + (vision->config.n_layers + 2) * sizeof(rf_vision_stage), err);
    if (weights)
        *weights = (rf_vision_weights){vision, be};
    return weights;
}

void rf_vision_weights_free(rf_vision_weights *weights)
{
    if (weights)
        free_stages(weights);
    free(weights);
}
