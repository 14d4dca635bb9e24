#include "model/encoder.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "base/macros.h"
#include "format/safetensors.h"

enum { N_MARKS = 3 /* [CLS] question [SEP] passage [SEP] */, MAX_PAIR_TOKENS = 512 };

typedef struct {
    rf_norm norm;
    const float *bias;
} layer_norm;

typedef struct {
    rf_linear q, k, v, out, up, down;
    layer_norm attention_norm, ffn_norm;
} layer;

/* T rows in the step and P pairs, of width D. */
typedef struct {
    rf_tensor x, q, k, v, heard; /* [T, D] */
    rf_tensor hidden;            /* [T, F] */
} activations;

enum { WORDS, POSITIONS, SEGMENTS, N_EMBEDDINGS };

struct rf_encoder {
    rf_backend *be;
    rf_archive archive;
    rf_wordpiece *vocab;
    rf_token cls, sep;
    int n_layers, width, ffn_width, n_heads, n_labels;
    int n_embedded[N_EMBEDDINGS];
    float norm_eps;
    int max_rows, max_pages; /* of a step */

    rf_arena arena;             /* host memory, down to here: */
    float *classifier;          /* [D + 1], the bias last */
    float *pooled;              /* [max_pages, D] */
    int32_t *ids[N_EMBEDDINGS]; /* [max_rows] */
    int32_t *pages;             /* 0, 1, 2, ... */
    rf_run *runs;
    layer *layers;

    const rf_weight *embeddings[N_EMBEDDINGS];
    layer_norm embedding_norm;
    rf_linear pooler;
    activations a;
    rf_kv kv; /* one layer's, which each layer uses in turn */
    RF_ARRAY(rf_weight *) weights;
    RF_ARRAY(void *) blocks;
};

/* One walk over the model's tensors serves to check them, to add up their size and to place them. */
typedef struct {
    rf_encoder *encoder;
    bool quantise, placing;
    size_t bytes;
    bool failed; /* after which every load does nothing */
    rf_error *err;
} loader;

static const rf_stored *find_tensor(loader *l, const char *name, const char *suffix, int n_rows, int n_cols)
{
    char full_name[160];
    snprintf(full_name, sizeof full_name, "%s.%s", name, suffix);
    const rf_stored *tensor =
        l->failed ? NULL : rf_archive_get(&l->encoder->archive, full_name, (int[]){n_rows, n_cols}, 2, l->err);
    l->failed = !tensor;
    return tensor;
}

static void *take_memory(loader *l, size_t bytes)
{
    rf_encoder *e = l->encoder;
    l->bytes += RF_ROUND_UP(bytes, 256);
    if (!l->placing || l->failed)
        return NULL;
    void *block = rf_array_reserve(&e->blocks, 1, l->err) ? e->be->alloc(e->be, bytes, l->err) : NULL;
    if (block)
        e->blocks.items[e->blocks.n++] = block;
    l->failed = !block;
    return block;
}

static float *decode_tensor(loader *l, const rf_stored *tensor)
{
    float *values = rf_alloc(tensor->n_values, sizeof *values, l->err);
    if (values)
        rf_type_get(tensor->type)->decode(values, tensor->data, tensor->n_values);
    l->failed = !values;
    return values;
}

static const float *load_vector(loader *l, const char *name, const char *suffix, int n)
{
    const rf_stored *tensor = find_tensor(l, name, suffix, 1, n);
    float *vector = take_memory(l, n * sizeof *vector), *values = vector ? decode_tensor(l, tensor) : NULL;
    if (values)
        l->encoder->be->upload(l->encoder->be, vector, values, n * sizeof *values);
    free(values);
    return vector;
}

static const rf_weight *load_matrix(loader *l, const char *name, int n_rows, int n_cols, bool quantise)
{
    rf_encoder *e = l->encoder;
    const rf_stored *tensor = find_tensor(l, name, "weight", n_rows, n_cols);
    if (!tensor)
        return NULL;
    quantise &= n_cols % rf_type_get(RF_Q8_0)->block_values == 0;
    rf_matrix matrix = {quantise ? RF_Q8_0 : tensor->type, 1, n_rows, n_cols, tensor->data, .lasting = !quantise};
    l->bytes += e->be->weight_bytes(e->be, &matrix);
    if (!l->placing)
        return NULL;

    float *values = NULL;
    void *blocks = NULL;
    if (quantise && (values = decode_tensor(l, tensor)) &&
        (blocks = rf_alloc(1, rf_type_bytes(RF_Q8_0, tensor->n_values), l->err)))
        rf_type_get(RF_Q8_0)->encode(blocks, values, tensor->n_values);
    matrix.data = quantise ? blocks : matrix.data;
    rf_weight *weight = NULL;
    if (matrix.data && rf_array_reserve(&e->weights, 1, l->err) &&
        (weight = e->be->weight_load(e->be, &matrix, l->err)))
        e->weights.items[e->weights.n++] = weight;
    if (quantise)
        rf_file_release(tensor->data, rf_type_bytes(tensor->type, tensor->n_values));
    free(values);
    free(blocks);
    l->failed = !weight;
    return weight;
}

static rf_linear load_linear(loader *l, const char *name, int n_out, int n_in)
{
    const rf_weight *weight = load_matrix(l, name, n_out, n_in, l->quantise);
    return (rf_linear){weight, load_vector(l, name, "bias", n_out)};
}

static layer_norm load_norm(loader *l, const char *name)
{
    rf_norm norm = {load_vector(l, name, "weight", l->encoder->width), l->encoder->norm_eps};
    return (layer_norm){norm, load_vector(l, name, "bias", l->encoder->width)};
}

static const char *in_layer(char name[static 96], int index, const char *part)
{
    snprintf(name, 96, "bert.encoder.layer.%d.%s", index, part);
    return name;
}

static void load_layer(loader *l, layer *w, int i)
{
    int D = l->encoder->width, F = l->encoder->ffn_width;
    char name[96];
    w->q = load_linear(l, in_layer(name, i, "attention.self.query"), D, D);
    w->k = load_linear(l, in_layer(name, i, "attention.self.key"), D, D);
    w->v = load_linear(l, in_layer(name, i, "attention.self.value"), D, D);
    w->out = load_linear(l, in_layer(name, i, "attention.output.dense"), D, D);
    w->attention_norm = load_norm(l, in_layer(name, i, "attention.output.LayerNorm"));
    w->up = load_linear(l, in_layer(name, i, "intermediate.dense"), F, D);
    w->down = load_linear(l, in_layer(name, i, "output.dense"), D, F);
    w->ffn_norm = load_norm(l, in_layer(name, i, "output.LayerNorm"));
}

/* Fills in `to`, which is the loader's encoder when placing and a throwaway otherwise. */
static bool load(loader *l, rf_encoder *to)
{
    static const char *const tables[] = {"bert.embeddings.word_embeddings", "bert.embeddings.position_embeddings",
                                         "bert.embeddings.token_type_embeddings"};
    const rf_encoder *e = l->encoder;
    for (int i = 0; i < N_EMBEDDINGS; i++)
        to->embeddings[i] = load_matrix(l, tables[i], e->n_embedded[i], e->width, false);
    to->embedding_norm = load_norm(l, "bert.embeddings.LayerNorm");
    for (int i = 0; i < e->n_layers; i++)
        load_layer(l, l->placing ? &to->layers[i] : &(layer){0}, i);
    to->pooler = load_linear(l, "bert.pooler.dense", e->width, e->width);

    rf_tensor *tensors[] = {&to->a.x, &to->a.q, &to->a.k, &to->a.v, &to->a.heard, &to->a.hidden};
    for (size_t i = 0; i < RF_COUNT(tensors); i++) {
        int n_cols = tensors[i] == &to->a.hidden ? e->ffn_width : e->width;
        *tensors[i] = (rf_tensor){take_memory(l, (size_t)e->max_rows * n_cols * sizeof(float)), e->max_rows, n_cols};
    }
    to->kv.shape = (rf_kv_shape){e->n_heads, e->width / e->n_heads, RF_KV_F16, RF_KV_F16};
    to->kv.page_stride = e->be->kv_page_bytes(e->be, to->kv.shape);
    to->kv.base = take_memory(l, to->kv.page_stride * e->max_pages);
    return !l->failed;
}

static bool read_size(const json_t *config, const char *key, int least, int most, int *size, rf_error *err)
{
    json_int_t value = json_integer_value(json_object_get(config, key));
    if (value < least || value > most)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "its %s is not between %d and %d; choose another --reranker", key,
                       least, most);
    *size = (int)value;
    return true;
}

static bool read_config(rf_encoder *e, const json_t *config, rf_error *err)
{
    rf_str positions = rf_json_str(json_object_get(config, "position_embedding_type"));
    if (!rf_str_is(rf_json_str(json_object_get(config, "model_type")), "bert") ||
        !rf_str_is(rf_json_str(json_object_get(config, "hidden_act")), "gelu") ||
        (positions.p && !rf_str_is(positions, "absolute")))
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "it is not a plain BERT; choose a --reranker such as cross-encoder/ms-marco-MiniLM-L6-v2");
    json_t *eps = json_object_get(config, "layer_norm_eps"), *labels = json_object_get(config, "id2label");
    if (eps && !(json_number_value(eps) > 0 && json_number_value(eps) < 1))
        return rf_fail(err, RF_ERR_INPUT, "its layer_norm_eps is not between 0 and 1; download it again");
    e->norm_eps = eps ? (float)json_number_value(eps) : 1e-12f;
    e->n_labels = labels ? (int)json_object_size(labels) : 2;
    if (!read_size(config, "num_hidden_layers", 1, 64, &e->n_layers, err) ||
        !read_size(config, "hidden_size", 2, 4096, &e->width, err) ||
        !read_size(config, "intermediate_size", 1, 16384, &e->ffn_width, err) ||
        !read_size(config, "num_attention_heads", 1, 256, &e->n_heads, err) ||
        !read_size(config, "vocab_size", 1, 1 << 21, &e->n_embedded[WORDS], err) ||
        !read_size(config, "max_position_embeddings", 16, 1 << 16, &e->n_embedded[POSITIONS], err) ||
        !read_size(config, "type_vocab_size", 2, 16, &e->n_embedded[SEGMENTS], err))
        return false;
    if (e->width % (2 * e->n_heads) || e->width / e->n_heads > RF_MAX_HEAD_DIM || e->n_labels < 1 || e->n_labels > 2)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "its heads or labels are not a reranker's; choose another --reranker");
    return true;
}

static bool open_files(rf_encoder *e, const char *folder, rf_error *err)
{
    if (!rf_is_folder(folder))
        return rf_fail(err, RF_ERR_UNSUPPORTED, "a reranker is a folder of safetensors; name one, or its repository");
    rf_path path;
    json_t *config = rf_path_format(&path, err, "%s/config.json", folder) ? rf_json_read(path.text, err) : NULL;
    bool ok = config && read_config(e, config, err) && rf_path_format(&path, err, "%s/tokenizer.json", folder) &&
              (e->vocab = rf_wordpiece_open(path.text, err)) && rf_safetensors_open(&e->archive, folder, err);
    json_decref(config);
    if (!ok)
        return false;
    e->cls = rf_wordpiece_find(e->vocab, RF_STR("[CLS]"));
    e->sep = rf_wordpiece_find(e->vocab, RF_STR("[SEP]"));
    if (e->cls == RF_NO_TOKEN || e->sep == RF_NO_TOKEN || rf_wordpiece_size(e->vocab) > e->n_embedded[WORDS])
        return rf_fail(err, RF_ERR_INPUT, "its tokenizer does not belong to its weights; download it again");
    return true;
}

static bool make_host_memory(rf_encoder *e, rf_error *err)
{
    e->max_rows = RF_MAX(e->be->prefill_rows, MAX_PAIR_TOKENS);
    e->max_pages = 2 * RF_CEIL_DIV(e->max_rows, RF_PAGE_TOKENS);
    for (int i = 0; i < N_EMBEDDINGS; i++)
        if (!(e->ids[i] = rf_arena_alloc(&e->arena, e->max_rows, sizeof(int32_t), err)))
            return false;
    if (!(e->classifier = rf_arena_alloc(&e->arena, e->width + 1, sizeof(float), err)) ||
        !(e->pooled = rf_arena_alloc(&e->arena, (size_t)e->max_pages * e->width, sizeof(float), err)) ||
        !(e->pages = rf_arena_alloc(&e->arena, e->max_pages, sizeof(int32_t), err)) ||
        !(e->runs = rf_arena_alloc(&e->arena, e->max_pages, sizeof(rf_run), err)) ||
        !(e->layers = rf_arena_alloc(&e->arena, e->n_layers, sizeof(layer), err)))
        return false;
    for (int i = 0; i < e->max_pages; i++)
        e->pages[i] = i;
    return true;
}

/* With two labels, the logit is the second's less the first's. */
static bool read_classifier(loader *l)
{
    rf_encoder *e = l->encoder;
    const rf_stored *weight = find_tensor(l, "classifier", "weight", e->n_labels, e->width);
    const rf_stored *bias = find_tensor(l, "classifier", "bias", 1, e->n_labels);
    float *weights = bias ? decode_tensor(l, weight) : NULL, *biases = weights ? decode_tensor(l, bias) : NULL;
    for (int label = 0; biases && label < e->n_labels; label++) {
        float sign = label == e->n_labels - 1 ? 1 : -1;
        for (int i = 0; i < e->width; i++)
            e->classifier[i] += sign * weights[label * e->width + i];
        e->classifier[e->width] += sign * biases[label];
    }
    free(weights);
    free(biases);
    return !l->failed;
}

rf_encoder *rf_encoder_open(const char *folder, rf_backend *be, rf_error *err)
{
    rf_encoder *encoder = rf_alloc(1, sizeof *encoder, err);
    if (!encoder)
        return NULL;
    encoder->be = be;
    loader checker = {encoder, .err = err};
    if (open_files(encoder, folder, err) && make_host_memory(encoder, err) && read_classifier(&checker) &&
        load(&checker, &(rf_encoder){0}))
        return encoder;
    rf_error_prefix(err, "%s", folder);
    rf_encoder_close(encoder);
    return NULL;
}

void rf_encoder_close(rf_encoder *encoder)
{
    if (!encoder)
        return;
    rf_encoder_park(encoder);
    free(encoder->weights.items);
    free(encoder->blocks.items);
    rf_arena_free(&encoder->arena);
    rf_wordpiece_free(encoder->vocab);
    rf_archive_close(&encoder->archive);
    free(encoder);
}

const rf_wordpiece *rf_encoder_vocab(const rf_encoder *encoder)
{
    return encoder->vocab;
}

size_t rf_encoder_bytes(const rf_encoder *e, bool quantise)
{
    loader counter = {(rf_encoder *)e, quantise, .err = &(rf_error){0}};
    load(&counter, &(rf_encoder){0});
    rf_extent extent = {
        .n_rows = e->max_rows,
        .width = RF_MAX(e->width, e->ffn_width),
        .matrix_values = (size_t)e->width * RF_MAX(e->width, e->ffn_width),
        .n_heads = e->n_heads,
        .n_kv_heads = e->n_heads,
        .head_dim = e->width / e->n_heads,
        .n_context = MAX_PAIR_TOKENS,
    };
    return counter.bytes + e->be->workspace_bytes(e->be, &extent);
}

bool rf_encoder_place(rf_encoder *encoder, bool quantise, rf_error *err)
{
    rf_encoder_park(encoder);
    if (load(&(loader){encoder, quantise, .placing = true, .err = err}, encoder) &&
        encoder->be->finish(encoder->be, err))
        return true;
    rf_encoder_park(encoder);
    return false;
}

void rf_encoder_park(rf_encoder *encoder)
{
    while (encoder->weights.n)
        encoder->be->weight_free(encoder->be, encoder->weights.items[--encoder->weights.n]);
    while (encoder->blocks.n)
        encoder->be->free(encoder->be, encoder->blocks.items[--encoder->blocks.n]);
}

static void put_row(rf_encoder *e, rf_run *run, rf_token token, int segment)
{
    int row = run->first_row + run->n_rows;
    e->ids[WORDS][row] = token;
    e->ids[POSITIONS][row] = run->n_rows++;
    e->ids[SEGMENTS][row] = segment;
}

static void put_text(rf_encoder *e, rf_run *run, rf_encoder_text text, int segment)
{
    for (int i = 0; i < text.n_tokens; i++)
        put_row(e, run, text.tokens[i], segment);
    put_row(e, run, e->sep, segment);
}

/* Lays out a run for each pair that fits the step, and returns how many do. */
static int gather_pairs(rf_encoder *e, rf_encoder_text question, const rf_encoder_text *passages, int n_passages)
{
    int room = RF_MIN(e->n_embedded[POSITIONS], MAX_PAIR_TOKENS) - N_MARKS, n_rows = 0, n_pages = 0, n_pairs = 0;
    question.n_tokens = RF_MIN(question.n_tokens, room / 2);
    for (; n_pairs < n_passages; n_pairs++) {
        rf_encoder_text passage = passages[n_pairs];
        passage.n_tokens = RF_MIN(passage.n_tokens, room - question.n_tokens);
        int length = question.n_tokens + passage.n_tokens + N_MARKS;
        if (n_rows + length > e->max_rows || n_pages + RF_CEIL_DIV(length, RF_PAGE_TOKENS) > e->max_pages)
            break;
        rf_run *run = &e->runs[n_pairs];
        *run = (rf_run){.first_row = n_rows, .pages = e->pages + n_pages};
        put_row(e, run, e->cls, 0);
        put_text(e, run, question, 0);
        put_text(e, run, passage, 1);
        n_rows += length;
        n_pages += RF_CEIL_DIV(length, RF_PAGE_TOKENS);
    }
    return n_pairs;
}

static void set_rows(activations *a, int n_rows)
{
    a->x.n_rows = a->q.n_rows = a->k.n_rows = a->v.n_rows = a->heard.n_rows = a->hidden.n_rows = n_rows;
}

/* Only [CLS] reaches the classifier, so after the last attention the other rows are dropped. */
static void keep_first_rows(rf_encoder *e, int n_pairs)
{
    size_t D = e->width;
    for (int i = 1; i < n_pairs; i++) {
        size_t first = e->runs[i].first_row;
        e->be->copy(e->be, e->a.x.data + i * D, e->a.x.data + first * D, D * sizeof(float));
        e->be->copy(e->be, e->a.heard.data + i * D, e->a.heard.data + first * D, D * sizeof(float));
    }
    set_rows(&e->a, n_pairs);
}

/* x = norm(x + W_out attend(W_q x, W_k x, W_v x));  x = norm(x + W_down gelu(W_up x)) */
static void run_layer(rf_encoder *e, const layer *w, bool last, int n_pairs)
{
    rf_backend *be = e->be;
    const activations *a = &e->a;
    rf_attention attention = {.n_heads = e->n_heads, .causal = false, .kv = e->kv};

    be->project(be, (rf_projection[]){{a->q, w->q}, {a->k, w->k}, {a->v, w->v}}, 3, a->x, (rf_norm){0});
    be->rope_and_store(be, a->q, a->k, a->v, &attention);
    be->attend(be, a->heard, a->q, &attention);
    if (last)
        keep_first_rows(e, n_pairs);
    be->project_add(be, a->x, a->heard, w->out);
    be->layer_norm(be, a->x, w->attention_norm.norm, w->attention_norm.bias);

    be->project(be, &(rf_projection){a->hidden, w->up}, 1, a->x, (rf_norm){0});
    be->gelu(be, a->hidden);
    be->project_add(be, a->x, a->hidden, w->down);
    be->layer_norm(be, a->x, w->ffn_norm.norm, w->ffn_norm.bias);
}

int rf_encoder_step(rf_encoder *e, rf_encoder_text question, const rf_encoder_text *passages, int n_passages,
                    float *logits, rf_error *err)
{
    rf_backend *be = e->be;
    const activations *a = &e->a;
    int n_pairs = gather_pairs(e, question, passages, n_passages);
    set_rows(&e->a, e->runs[n_pairs - 1].first_row + e->runs[n_pairs - 1].n_rows);

    be->begin(be, e->runs, n_pairs);
    be->embed(be, a->x, e->embeddings[WORDS], e->ids[WORDS]);
    for (int i = WORDS + 1; i < N_EMBEDDINGS; i++) {
        be->embed(be, a->q, e->embeddings[i], e->ids[i]);
        be->add(be, a->x, a->q);
    }
    be->layer_norm(be, a->x, e->embedding_norm.norm, e->embedding_norm.bias);
    for (int i = 0; i < e->n_layers; i++)
        run_layer(e, &e->layers[i], i + 1 == e->n_layers, n_pairs);
    be->project(be, &(rf_projection){a->q, e->pooler}, 1, a->x, (rf_norm){0});
    be->download(be, e->pooled, a->q.data, (size_t)n_pairs * e->width * sizeof(float));
    if (!be->finish(be, err))
        return 0;

    for (int pair = 0; pair < n_pairs; pair++) {
        logits[pair] = e->classifier[e->width];
        for (int i = 0; i < e->width; i++)
            logits[pair] += e->classifier[i] * tanhf(e->pooled[pair * e->width + i]);
    }
    return n_pairs;
}
