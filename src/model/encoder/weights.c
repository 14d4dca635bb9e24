/* weights.c: an encoder's tensors. One walk over them serves to check them, to add up their size and to place them. */
#include <stdio.h>

#include "base/macros.h"
#include "model/encoder/internal.h"
#include "os/pages.h"

#define MAX_PLACED_WORD_TABLE_BYTES (128 * RF_MIB) /* BERT-base's takes 90 MiB, and the smallest XLM-R's 366 */

typedef struct {
    rf_encoder *encoder;
    bool quantise;
    bool is_placing; /* otherwise it only checks and counts */
    size_t n_bytes;
    bool has_failed; /* once set, every further load does nothing */
    rf_error *err;
} loader;

typedef struct {
    char text[128];
} tensor_name;

static tensor_name embedding_name(const rf_encoder *e, const char *hf, const char *gguf)
{
    tensor_name name;
    if (e->in_gguf)
        snprintf(name.text, sizeof name.text, "%s", gguf);
    else
        snprintf(name.text, sizeof name.text, "%sembeddings.%s", e->prefix, hf);
    return name;
}

static tensor_name table_name(const rf_encoder *e, int table)
{
    static const char *const hf[N_EMBEDDINGS] = {"word_embeddings", "position_embeddings", "token_type_embeddings"};
    static const char *const gguf[N_EMBEDDINGS] = {"token_embd", "position_embd", "token_types"};
    return embedding_name(e, hf[table], gguf[table]);
}

static tensor_name layer_name(const rf_encoder *e, int layer, const char *hf, const char *gguf)
{
    tensor_name name;
    if (e->in_gguf)
        snprintf(name.text, sizeof name.text, "blk.%d.%s", layer, gguf);
    else
        snprintf(name.text, sizeof name.text, "%sencoder.layer.%d.%s", e->prefix, layer, hf);
    return name;
}

static const rf_file_tensor *find_tensor(loader *l, const char *name, const char *suffix, int n_rows, int n_cols)
{
    if (l->has_failed)
        return NULL;
    char full_name[160];
    snprintf(full_name, sizeof full_name, "%s.%s", name, suffix);
    int shape[] = {n_rows, n_cols};
    const rf_file_tensor *tensor = rf_tensor_file_get(&l->encoder->tensor_file, full_name, shape, 2, l->err);
    if (tensor && n_cols % rf_type_get(tensor->type)->block_values) {
        rf_error_set(l->err, RF_ERR_INPUT, "the rows of %s split its blocks; " RF_DOWNLOAD_AGAIN, full_name);
        tensor = NULL;
    }
    l->has_failed = !tensor;
    return tensor;
}

/* The tensor as floats in host memory, which the caller frees; or NULL. */
static float *decode_tensor(loader *l, const rf_file_tensor *tensor)
{
    if (l->has_failed)
        return NULL;
    float *values = rf_alloc(tensor->n_values, sizeof *values, l->err);
    if (values)
        rf_type_get(tensor->type)->decode(values, tensor->data, tensor->n_values);
    l->has_failed = !values;
    return values;
}

/* Memory on the back end; NULL unless placing. */
static void *allocate(loader *l, size_t n_bytes)
{
    rf_encoder *e = l->encoder;
    l->n_bytes += RF_ROUND_UP(n_bytes, 256);
    if (!l->is_placing || l->has_failed)
        return NULL;
    void *buffer = rf_array_reserve(&e->buffers, 1, l->err) ? e->be->alloc(e->be, n_bytes, l->err) : NULL;
    if (buffer)
        e->buffers.items[e->buffers.n++] = buffer;
    l->has_failed = !buffer;
    return buffer;
}

static const float *load_vector(loader *l, const char *name, const char *suffix, int n)
{
    const rf_file_tensor *tensor = find_tensor(l, name, suffix, 1, n);
    float *vector = allocate(l, n * sizeof *vector);
    if (!vector)
        return NULL;
    float *values = decode_tensor(l, tensor);
    if (values)
        l->encoder->be->upload(l->encoder->be, vector, values, n * sizeof *values);
    free(values);
    return vector;
}

static const rf_weight *place_matrix(loader *l, const rf_matrix *matrix)
{
    rf_encoder *e = l->encoder;
    rf_weight *weight = rf_array_reserve(&e->matrices, 1, l->err) ? e->be->weight_load(e->be, matrix, l->err) : NULL;
    if (weight)
        e->matrices.items[e->matrices.n++] = weight;
    return weight;
}

static const rf_weight *place_converted(loader *l, const rf_file_tensor *tensor, rf_matrix matrix)
{
    const rf_weight *weight = NULL;
    float *values = decode_tensor(l, tensor);
    void *blocks = values ? rf_alloc(1, rf_type_bytes(matrix.type, tensor->n_values), l->err) : NULL;
    if (blocks) {
        rf_type_get(matrix.type)->encode(blocks, values, tensor->n_values);
        matrix.data = blocks;
        weight = place_matrix(l, &matrix);
    }
    rf_pages_evict(tensor->data, rf_type_bytes(tensor->type, tensor->n_values));
    free(values);
    free(blocks);
    return weight;
}

/* The type in which a layer's matrix is placed. The CPU multiplies F16 twice as fast as F32, and Q8_0 would move an
 * embedding by more than 0.001. */
static rf_type layer_type(const loader *l, rf_type stored, int n_cols)
{
    bool is_quantised = rf_type_get(stored)->block_values > 1;
    if (l->quantise && !is_quantised && n_cols % rf_type_get(RF_Q8_0)->block_values == 0)
        return RF_Q8_0;
    return l->encoder->is_base && stored == RF_F32 ? RF_F16 : stored;
}

static const rf_weight *load_matrix(loader *l, const char *name, int n_rows, int n_cols, bool may_convert)
{
    rf_backend *be = l->encoder->be;
    const rf_file_tensor *tensor = find_tensor(l, name, "weight", n_rows, n_cols);
    if (!tensor)
        return NULL;
    rf_type type = may_convert ? layer_type(l, tensor->type, n_cols) : tensor->type;
    rf_matrix matrix = {type, 1, n_rows, n_cols, tensor->data, .persistent = type == tensor->type};
    l->n_bytes += be->weight_bytes(be, &matrix);
    if (!l->is_placing)
        return NULL;
    const rf_weight *weight = matrix.persistent ? place_matrix(l, &matrix) : place_converted(l, tensor, matrix);
    l->has_failed = !weight;
    return weight;
}

static rf_linear load_linear(loader *l, const char *name, int n_out, int n_in)
{
    const rf_weight *weight = load_matrix(l, name, n_out, n_in, true);
    return (rf_linear){.weight = weight, .bias = load_vector(l, name, "bias", n_out)};
}

static rf_encoder_norm load_norm(loader *l, const char *name)
{
    rf_norm norm = {load_vector(l, name, "weight", l->encoder->hidden_size), l->encoder->norm_eps};
    return (rf_encoder_norm){norm, load_vector(l, name, "bias", l->encoder->hidden_size)};
}

static void load_embeddings(loader *l, rf_encoder_weights *w)
{
    const rf_encoder *e = l->encoder;
    for (int i = 0; i < N_EMBEDDINGS; i++) {
        if (i == WORDS && e->mapped_words)
            continue;
        tensor_name name = table_name(e, i);
        w->embeddings[i] = load_matrix(l, name.text, e->n_embedding_rows[i], e->hidden_size, false);
    }
    w->embedding_norm = load_norm(l, embedding_name(e, "LayerNorm", "token_embd_norm").text);
}

static rf_encoder_layer load_layer(loader *l, int i)
{
    const rf_encoder *e = l->encoder;
    int D = e->hidden_size, F = e->ffn_size;
    rf_encoder_layer w;
    w.q = load_linear(l, layer_name(e, i, "attention.self.query", "attn_q").text, D, D);
    w.k = load_linear(l, layer_name(e, i, "attention.self.key", "attn_k").text, D, D);
    w.v = load_linear(l, layer_name(e, i, "attention.self.value", "attn_v").text, D, D);
    w.out = load_linear(l, layer_name(e, i, "attention.output.dense", "attn_output").text, D, D);
    w.attention_norm = load_norm(l, layer_name(e, i, "attention.output.LayerNorm", "attn_output_norm").text);
    w.up = load_linear(l, layer_name(e, i, "intermediate.dense", "ffn_up").text, F, D);
    w.down = load_linear(l, layer_name(e, i, "output.dense", "ffn_down").text, D, F);
    w.ffn_norm = load_norm(l, layer_name(e, i, "output.LayerNorm", "layer_output_norm").text);
    return w;
}

static rf_tensor allocate_rows(loader *l, int n_cols)
{
    int n_rows = l->encoder->max_rows;
    return (rf_tensor){allocate(l, (size_t)n_rows * n_cols * sizeof(float)), n_rows, n_cols};
}

static void allocate_scratch(loader *l, rf_encoder_weights *w)
{
    const rf_encoder *e = l->encoder;
    w->scratch.x = allocate_rows(l, e->hidden_size);
    w->scratch.q = allocate_rows(l, e->hidden_size);
    w->scratch.k = allocate_rows(l, e->hidden_size);
    w->scratch.v = allocate_rows(l, e->hidden_size);
    w->scratch.attn_out = allocate_rows(l, e->hidden_size);
    w->scratch.ffn_act = allocate_rows(l, e->ffn_size);
    w->kv.shape = (rf_kv_shape){e->n_heads, e->hidden_size / e->n_heads, RF_KV_F16, RF_KV_F16};
    w->kv.page_stride = e->be->kv_page_bytes(e->be, w->kv.shape);
    w->kv.base = allocate(l, w->kv.page_stride * e->max_pages);
}

static bool load_all(loader *l)
{
    rf_encoder *e = l->encoder;
    rf_encoder_weights unused = {0};
    rf_encoder_weights *w = l->is_placing ? &e->placed : &unused;
    load_embeddings(l, w);
    for (int i = 0; i < e->n_layers; i++) {
        rf_encoder_layer layer = load_layer(l, i);
        if (l->is_placing)
            w->layers[i] = layer;
    }
    if (!e->is_base)
        w->pooler = load_linear(l, e->family->pooler, e->hidden_size, e->hidden_size);
    allocate_scratch(l, w);
    return !l->has_failed;
}

/* With two labels, the logit is the second label's minus the first's. */
static void read_classifier(loader *l)
{
    rf_encoder *e = l->encoder;
    const rf_file_tensor *weight = find_tensor(l, e->family->classifier, "weight", e->n_labels, e->hidden_size);
    const rf_file_tensor *bias = find_tensor(l, e->family->classifier, "bias", 1, e->n_labels);
    float *weights = decode_tensor(l, weight);
    float *biases = decode_tensor(l, bias);
    for (int label = 0; biases && label < e->n_labels; label++) {
        float sign = label == e->n_labels - 1 ? 1 : -1;
        for (int i = 0; i < e->hidden_size; i++)
            e->classifier[i] += sign * weights[label * e->hidden_size + i];
        e->classifier[e->hidden_size] += sign * biases[label];
    }
    free(weights);
    free(biases);
}

static void keep_large_word_table_mapped(loader *l)
{
    rf_encoder *e = l->encoder;
    tensor_name name = table_name(e, WORDS);
    const rf_file_tensor *words = find_tensor(l, name.text, "weight", e->n_embedding_rows[WORDS], e->hidden_size);
    if (!words || words->n_values * sizeof(float) <= MAX_PLACED_WORD_TABLE_BYTES)
        return;
    e->mapped_words = words;
    e->word_rows = rf_arena_alloc(&e->arena, (size_t)e->max_rows * e->hidden_size, sizeof(float), l->err);
    l->has_failed = !e->word_rows;
}

bool rf_encoder_check_weights(rf_encoder *encoder, rf_error *err)
{
    loader checker = {encoder, .err = err};
    if (!encoder->is_base)
        read_classifier(&checker);
    keep_large_word_table_mapped(&checker);
    return load_all(&checker);
}

size_t rf_encoder_bytes(const rf_encoder *e, bool quantise)
{
    loader counter = {(rf_encoder *)e, quantise, .err = &(rf_error){0}};
    load_all(&counter);
    rf_max_shapes shapes = {
        .n_rows = e->max_rows,
        .hidden_size = RF_MAX(e->hidden_size, e->ffn_size),
        .matrix_values = (size_t)e->hidden_size * RF_MAX(e->hidden_size, e->ffn_size),
        .n_heads = e->n_heads,
        .n_kv_heads = e->n_heads,
        .head_dim = e->hidden_size / e->n_heads,
        .n_context = RF_MAX(e->max_tokens, MAX_PAIR_TOKENS),
    };
    return counter.n_bytes + e->be->workspace_bytes(e->be, &shapes);
}

bool rf_encoder_place(rf_encoder *encoder, bool quantise, rf_error *err)
{
    rf_encoder_park(encoder);
    loader placer = {encoder, quantise, .is_placing = true, .err = err};
    if (load_all(&placer) && encoder->be->finish(encoder->be, err))
        return true;
    rf_encoder_park(encoder);
    return false;
}

bool rf_encoder_is_placed(const rf_encoder *encoder)
{
    return encoder->matrices.n > 0;
}

void rf_encoder_park(rf_encoder *encoder)
{
    while (encoder->matrices.n)
        encoder->be->weight_free(encoder->be, encoder->matrices.items[--encoder->matrices.n]);
    while (encoder->buffers.n)
        encoder->be->free(encoder->be, encoder->buffers.items[--encoder->buffers.n]);
}
