/* embeddings.c: the embedding routes of OpenAI, Ollama and llama-server. They differ in their defaults and replies.
 *
 * A reply is written as text, since it may have millions of numbers. */
#include <math.h>
#include <openssl/evp.h>

#include "base/macros.h"
#include "engine/retrieval.h"
#include "net/fetch.h"
#include "os/clock.h"
#include "server/parse/embedding_input.h"
#include "server/respond.h"
#include "server/routes.h"

enum {
    MAX_VALUES = 1 << 24, /* in a reply */
    BYTES_PER_VALUE = 32, /* as a float, and as text in a buffer that doubles */
};

typedef struct {
    const rf_call *call;
    rf_embedding_input input;
    rf_str model;
    bool in_base64, normalises;
    bool is_per_token; /* there is a vector for each token, and not for each input */
    int n_dims;        /* that the client gets */
    int stride;        /* between vectors */
    float *vectors;
    int n_inputs;
    size_t n_tokens;
    double started_ms;
} embedding;

typedef struct {
    const char *input_key, *other_input_key;
    bool truncates;        /* by default */
    bool normalises;       /* by default, even if the model does not */
    bool allows_per_token; /* --pooling none */
    bool takes_one_text;
    bool is_ollamas;
    void (*write)(rf_buf *out, const embedding *e);
} api;

/* Replies */

static void write_base64(rf_buf *out, const float *vector, int n_dims)
{
    enum { CHUNK = 192 }; /* a multiple of 3, so that only the last chunk is padded */
    unsigned char text[CHUNK * sizeof(float) / 3 * 4 + 1];
    rf_buf_putc(out, '"');
    for (int i = 0; i < n_dims; i += CHUNK) {
        int n_bytes = RF_MIN(CHUNK, n_dims - i) * (int)sizeof(float);
        rf_buf_append(out, text, EVP_EncodeBlock(text, (const unsigned char *)(vector + i), n_bytes));
    }
    rf_buf_putc(out, '"');
}

/* Nine digits give a float back exactly. */
static void write_floats(rf_buf *out, const embedding *e, size_t row)
{
    const float *vector = e->vectors + row * e->stride;
    rf_buf_putc(out, '[');
    for (int i = 0; i < e->n_dims; i++)
        rf_buf_printf(out, vector[i] == truncf(vector[i]) ? "%s%.1f" : "%s%.9g", i ? "," : "", vector[i]);
    rf_buf_putc(out, ']');
}

/* Ends the reply's object with the model's name, and the indices of any truncated inputs. */
static void write_ending(rf_buf *out, const embedding *e)
{
    json_t *model = rf_json_string(e->model);
    rf_buf_puts(out, ",\"model\":");
    rf_json_dump(out, model);
    json_decref(model);
    for (size_t i = 0; i < e->input.truncated.n; i++)
        rf_buf_printf(out, "%s%d", i ? "," : ",\"truncated\":[", e->input.truncated.items[i]);
    rf_buf_puts(out, e->input.truncated.n ? "]}" : "}");
}

static void write_openai(rf_buf *out, const embedding *e)
{
    rf_buf_puts(out, "{\"object\":\"list\",\"data\":[");
    for (int i = 0; i < e->n_inputs; i++) {
        rf_buf_printf(out, "%s{\"object\":\"embedding\",\"index\":%d,\"embedding\":", i ? "," : "", i);
        if (e->in_base64)
            write_base64(out, e->vectors + (size_t)i * e->stride, e->n_dims);
        else
            write_floats(out, e, i);
        rf_buf_putc(out, '}');
    }
    rf_buf_printf(out, "],\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu}", e->n_tokens, e->n_tokens);
    write_ending(out, e);
}

static void write_ollama(rf_buf *out, const embedding *e)
{
    rf_buf_puts(out, "{\"embeddings\":[");
    for (int i = 0; i < e->n_inputs; i++) {
        rf_buf_puts(out, i ? "," : "");
        write_floats(out, e, i);
    }
    rf_buf_printf(out, "],\"total_duration\":%.0f,\"load_duration\":0,\"prompt_eval_count\":%zu",
                  (rf_now_ms() - e->started_ms) * 1e6, e->n_tokens);
    write_ending(out, e);
}

static void write_ollama_single(rf_buf *out, const embedding *e)
{
    rf_buf_puts(out, "{\"embedding\":");
    if (e->n_inputs)
        write_floats(out, e, 0);
    else
        rf_buf_puts(out, "[]");
    write_ending(out, e);
}

static void write_llama_server(rf_buf *out, const embedding *e)
{
    size_t row = 0, n_marked = 0;
    rf_buf_putc(out, '[');
    for (int i = 0; i < e->n_inputs; i++) {
        rf_buf_printf(out, "%s{\"index\":%d,\"embedding\":[", i ? "," : "", i);
        int n_rows = e->is_per_token ? e->input.inputs[i].n_tokens : 1;
        for (int t = 0; t < n_rows; t++) {
            rf_buf_puts(out, t ? "," : "");
            write_floats(out, e, row++);
        }
        bool is_truncated = n_marked < e->input.truncated.n && e->input.truncated.items[n_marked] == i;
        n_marked += is_truncated;
        rf_buf_puts(out, is_truncated ? "],\"truncated\":true}" : "]}");
    }
    rf_buf_putc(out, ']');
}

static const api openai = {"input", "content", .write = write_openai};
static const api ollama = {
    "input", "input", .truncates = true, .normalises = true, .is_ollamas = true, .write = write_ollama};
static const api ollama_single = {"prompt", "prompt", .is_ollamas = true, .takes_one_text = true,
                                  .write = write_ollama_single};
static const api llama_server = {"content", "input", .normalises = true, .allows_per_token = true,
                                 .write = write_llama_server};

/* Making the vectors */

static size_t count_rows(const embedding *e)
{
    return e->is_per_token ? e->n_tokens : (size_t)e->n_inputs;
}

static bool allocate_vectors(embedding *e, rf_error *err)
{
    size_t n_values = count_rows(e) * e->stride;
    if (n_values > MAX_VALUES)
        return rf_fail(err, RF_ERR_INPUT, "the reply would have more than %d numbers; send fewer inputs at once",
                       MAX_VALUES);
    if (!rf_exchange_reserve(e->call->exchange, RF_FOR_REPLY, n_values * BYTES_PER_VALUE, err))
        return false;
    e->vectors = rf_alloc(n_values, sizeof(float), err);
    return e->vectors != NULL;
}

/* Checks the vectors, and normalises what the client gets of each. */
static bool finish_vectors(embedding *e, rf_error *err)
{
    for (size_t row = 0; row < count_rows(e); row++) {
        float *vector = e->vectors + row * e->stride;
        double squares = 0;
        for (int i = 0; i < e->n_dims; i++)
            squares += (double)vector[i] * vector[i];
        if (!isfinite(squares))
            return rf_fail(err, RF_ERR_DEVICE, "an embedding is not finite; name another --embedding-model");
        if (!e->normalises || squares == 0)
            continue;
        double scale = 1 / sqrt(squares);
        for (int i = 0; i < e->n_dims; i++)
            vector[i] = (float)(vector[i] * scale);
    }
    return true;
}

/* Ollama takes any other number for all of them. */
static int read_dimensions(const api *a, rf_field body, int n_dims)
{
    rf_field field = rf_field_get(body, "dimensions");
    if (!a->is_ollamas)
        return (int)rf_field_integer(field, 1, n_dims, n_dims);
    long long n_wanted = rf_field_integer(field, LLONG_MIN, LLONG_MAX, n_dims);
    return n_wanted > 0 && n_wanted < n_dims ? (int)n_wanted : n_dims;
}

static bool read_normalises(rf_field body, bool by_default)
{
    enum { NO_NORM = -1, EUCLIDEAN = 2 }; /* llama-server's values */
    rf_field field = rf_field_get(body, "embd_normalize");
    long long norm = rf_field_integer(field, INT_MIN, INT_MAX, by_default ? EUCLIDEAN : NO_NORM);
    if (norm != NO_NORM && norm != EUCLIDEAN)
        rf_field_fail(field, RF_ERR_UNSUPPORTED, "is not supported with that value; use 2, or -1 for none");
    return rf_field_flag(rf_field_get(body, "normalize"), norm == EUCLIDEAN);
}

static void read_settings(embedding *e, const api *a, rf_field body)
{
    const rf_embedder_info *info = rf_embedder_info_get(e->input.embedder);
    e->is_per_token = info->pooling == RF_POOLING_NONE;
    e->stride = info->n_dims;
    e->n_dims = read_dimensions(a, body, info->n_dims);
    e->in_base64 = rf_field_word(rf_field_get(body, "encoding_format"), "float, base64", 0) == 1;
    e->normalises = read_normalises(body, (a->normalises || info->normalises) && !e->is_per_token);
    e->input.model = a == &openai ? rf_json_str(rf_field_get(body, "model").value) : (rf_str){0};

    long long n_kept = rf_field_integer(rf_field_get(body, "truncate_prompt_tokens"), -1, INT_MAX, 0); /* vLLM's */
    bool truncates = a->truncates || n_kept || e->call->service->engine_config->embedding.truncates;
    e->input.truncates = rf_field_flag(rf_field_get(body, "truncate"), truncates);
    e->input.max_tokens = n_kept > 0 ? (int)RF_MIN(n_kept, info->max_tokens) : info->max_tokens;
}

static bool embed_here(embedding *e, const api *a, rf_field body, rf_field input, rf_error *err)
{
    const rf_call *call = e->call;
    read_settings(e, a, body);
    if (err->code)
        return false;
    if (e->is_per_token && !a->allows_per_token)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "with --pooling none there is a vector for each token; use /embedding");
    if (!rf_embedding_input_read(&e->input, input, call->exchange))
        return false;
    e->n_inputs = e->input.n_inputs;
    e->n_tokens = e->input.tokens.n;
    if (!allocate_vectors(e, err))
        return false;
    rf_embedding_pass pass = {e->input.inputs, e->n_inputs, .vectors = e->vectors};
    return rf_engine_embed(call->service->shared_engine, &pass, rf_exchange_is_wanted, call->exchange, err);
}

static bool fail_bad_upstream(rf_error *err)
{
    return rf_fail_gateway(err, "the upstream's reply is not a list of embeddings; check that it serves them");
}

static bool read_upstream_vectors(embedding *e, const json_t *reply, rf_error *err)
{
    const json_t *data = json_object_get(reply, "data");
    json_int_t n_tokens = json_integer_value(json_object_get(json_object_get(reply, "usage"), "prompt_tokens"));
    e->n_tokens = RF_MAX(n_tokens, 0);
    e->n_dims = e->stride = (int)json_array_size(json_object_get(json_array_get(data, 0), "embedding"));
    if (!e->n_dims || json_array_size(data) != (size_t)e->n_inputs)
        return fail_bad_upstream(err);
    if (!allocate_vectors(e, err))
        return false;
    for (int i = 0; i < e->n_inputs; i++)
        e->vectors[(size_t)i * e->stride] = NAN; /* marks a vector that has not come yet */
    for (int i = 0; i < e->n_inputs; i++) {
        const json_t *item = json_array_get(data, i), *vector = json_object_get(item, "embedding");
        const json_t *stated = json_object_get(item, "index");
        json_int_t index = stated ? json_integer_value(stated) : i;
        if (json_array_size(vector) != (size_t)e->n_dims || index < 0 || index >= e->n_inputs ||
            !isnan(e->vectors[index * e->stride]))
            return fail_bad_upstream(err);
        for (int j = 0; j < e->n_dims; j++) {
            const json_t *value = json_array_get(vector, j);
            if (!json_is_number(value))
                return fail_bad_upstream(err);
            e->vectors[index * e->stride + j] = (float)json_number_value(value);
        }
    }
    return true;
}

/* An upstream is asked in OpenAI's API, whatever the client's is. */
static bool embed_upstream(embedding *e, const api *a, rf_field input, rf_error *err)
{
    e->normalises = read_normalises(rf_field_root(e->call->body, err), a->normalises);
    e->n_inputs = (int)rf_embedding_input_count(input.value);
    if (err->code)
        return false;
    json_t *dimensions = json_object_get(e->call->body, "dimensions");
    json_t *body = json_pack("{s:O, s:O*, s:s}", "input", input.value, "dimensions",
                             json_number_value(dimensions) > 0 ? dimensions : NULL, "encoding_format", "float");
    if (e->model.n)
        body = rf_json_with(body, "model",
                            rf_json_string(a->is_ollamas ? rf_ollama_upstream_name(e->call, e->model) : e->model));
    if (!body)
        return rf_fail_memory(err);
    json_t *reply = rf_call_ask_upstream(e->call, "/v1/embeddings", body, err);
    bool ok = reply && read_upstream_vectors(e, reply, err);
    json_decref(reply);
    json_decref(body);
    return ok;
}

static bool make_vectors(embedding *e, const api *a, rf_error *err)
{
    rf_field body = rf_field_root(e->call->body, err);
    rf_field input = rf_field_either(body, a->input_key, a->other_input_key);
    if (a->takes_one_text)
        (void)rf_field_text(input);
    bool is_empty_list = json_is_array(input.value) && !json_array_size(input.value);
    if (a->is_ollamas && (!input.value || is_empty_list || rf_field_is(input, ""))) /* its way to load a model */
        return !err->code;
    if (!input.value)
        rf_field_need(body, a->input_key);
    if (err->code)
        return false;
    bool ok = e->input.embedder ? embed_here(e, a, body, input, err) : embed_upstream(e, a, input, err);
    return ok && finish_vectors(e, err);
}

static bool serve(const rf_call *call, const api *a, rf_error *err)
{
    const rf_service *service = call->service;
    embedding e = {call, {.embedder = rf_engine_embedder(service->shared_engine)}, .started_ms = rf_now_ms()};
    if (e.input.embedder)
        e.model = rf_service_embedder_name(service);
    else if (!rf_call_has_upstream(call))
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "this server has no embedding model; start it with --embedding-model MODEL");
    else if (a == &openai)
        return rf_call_forward(call, "/v1/embeddings", err);
    else if (a->is_ollamas && rf_call_has_ollama(call)) /* its /v1/embeddings always truncates, and always scales */
        return rf_call_forward(call, call->route, err);
    else
        e.model = rf_json_str(json_object_get(call->body, "model"));

    bool ok = make_vectors(&e, a, err);
    if (ok) {
        rf_buf reply = {0};
        a->write(&reply, &e);
        rf_call_log_batch(call, e.n_inputs, e.input.truncated.n, e.n_tokens, e.started_ms);
        rf_respond_text(call->exchange, &reply);
    }
    rf_embedding_input_free(&e.input);
    free(e.vectors);
    return ok;
}

/* llama-server has a reply of its own at /embeddings. OpenAI's clients, whose base URL may lack /v1, name a model. */
bool rf_route_embeddings(const rf_call *call, rf_error *err)
{
    bool names_model = json_object_get(call->body, "model") && json_object_get(call->body, "input");
    bool is_openai = names_model || strstr(rf_exchange_path(call->exchange), "v1/");
    return serve(call, is_openai ? &openai : &llama_server, err);
}

bool rf_route_llama_embedding(const rf_call *call, rf_error *err)
{
    return serve(call, &llama_server, err);
}

bool rf_route_ollama_embed(const rf_call *call, rf_error *err)
{
    return serve(call, &ollama, err);
}

bool rf_route_ollama_embeddings(const rf_call *call, rf_error *err)
{
    return serve(call, &ollama_single, err);
}
