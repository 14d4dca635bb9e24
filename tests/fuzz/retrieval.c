/* The body of a request for embeddings or a reranking, through to the tokens that a model would read and back.
 *
 * The input is the route's index as a byte from '0' on, a digit for the back end, and the body. An upstream's reply
 * follows a NUL. */
#include "engine/retrieval.h"
#include "json_mutator.h"
#include "offline.h"

enum { DECODER, ENCODER, UPSTREAM, N_BACK_ENDS };

static const route retrieval_routes[] = {
    {"/v1/embeddings", NULL, rf_route_embeddings}, {"/embeddings", NULL, rf_route_embeddings},
    {"/api/embed", NULL, rf_route_ollama_embed},   {"/api/embeddings", NULL, rf_route_ollama_embeddings},
    {"/v1/rerank", NULL, rf_route_rerank},
};

static rf_embedder *embedders[N_BACK_ENDS];
static rf_reranker *reranker;
static rf_str upstream_reply;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chose these names */
bool __wrap_rf_engine_embed(rf_engine *self, rf_embedding_pass *pass, bool (*wanted)(void *), void *context,
                            rf_error *err)
{
    (void)wanted, (void)context, (void)err;
    const rf_embedder_info *info = rf_embedder_info_get(rf_engine_embedder(self));
    float *vector = pass->vectors;
    for (const rf_encoder_text *text = pass->inputs; text < pass->inputs + pass->n_inputs; text++) {
        assert(text->n_tokens >= 1 && text->n_tokens <= info->max_tokens);
        for (int i = 0; i < text->n_tokens; i++) {
            assert(text->tokens[i] >= 0 && text->tokens[i] < info->n_vocab);
            vector[info->n_dims - 1] = vector[0] = (float)text->tokens[i];
            if (info->pooling == RF_POOLING_NONE || i == text->n_tokens - 1)
                vector += info->n_dims;
        }
    }
    return true;
}

rf_reranker *__wrap_rf_engine_reranker(const rf_engine *self, rf_error *err)
{
    (void)self, (void)err;
    return reranker;
}

bool __wrap_rf_engine_rerank(rf_engine *self, rf_rerank_pass *pass, size_t n_tokens, bool (*wanted)(void *),
                             void *context, rf_error *err)
{
    (void)self, (void)n_tokens, (void)wanted, (void)context;
    for (double share_done = 0; share_done < 1;)
        assert(rf_rerank_pass_step(pass, &share_done, err));
    return rf_rerank_pass_finish(pass, err);
}

bool __wrap_rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err)
{
    (void)peer, (void)err;
    fetch->status = 404; /* only capability probes come here */
    return true;
}

/* A body that is relayed whole gets its reply unread. */
bool __wrap_rf_call_forward(const rf_call *call, const char *path, rf_error *err)
{
    (void)path, (void)err;
    rf_respond(call->exchange, json_object());
    return true;
}

json_t *__wrap_rf_call_ask_upstream(const rf_call *call, const char *path, const json_t *body, rf_error *err)
{
    (void)call, (void)path;
    assert(json_object_get(body, "input"));
    return rf_json_parse(upstream_reply, err);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void open_models(void)
{
    rf_error err;
    open_service();
    engine.runtime = &runtime;
    assert((proxy.replicas = rf_replicas_open(&config, &err)));
    config.embedding.model = config.reranker = "tiny";
    rf_backend *be = rf_cpu_open(1, NULL, &err);
    embedders[DECODER] = rf_embedder_open(RF_TINY_MODELS "/qwen2", (rf_embedder_config){RF_POOLING_NONE, 16}, be, &err);
    embedders[ENCODER] =
        rf_embedder_open(RF_TINY_MODELS "/fuzz/bert", (rf_embedder_config){RF_POOLING_MEAN, 0}, be, &err);
    reranker = rf_reranker_open(RF_TINY_MODELS "/fuzz/bert", NULL, be, &err);
    assert(embedders[DECODER] && embedders[ENCODER] && reranker && rf_reranker_place(reranker, &err));
}

/* Each text in a list gets one vector. */
static void check_count(rf_str body, const json_t *reply)
{
    json_t *request = rf_json_parse(body, &(rf_error){0});
    const json_t *inputs = json_object_get(request, "input");
    const json_t *vectors = json_object_get(reply, json_object_get(reply, "data") ? "data" : "embeddings");
    bool are_texts = json_array_size(inputs) > 0;
    for (size_t i = 0; i < json_array_size(inputs); i++)
        are_texts &= json_is_string(json_array_get(inputs, i));
    assert(!vectors || !are_texts || json_array_size(vectors) == json_array_size(inputs));
    json_decref(request);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    if (!reranker)
        open_models();
    rf_str input = {(const char *)bytes, n_bytes};
    const route *to = &retrieval_routes[(rf_fuzz_byte(&input) - '0') % RF_COUNT(retrieval_routes)];
    unsigned back_end = rf_fuzz_byte(&input) % N_BACK_ENDS;
    rf_str body = rf_fuzz_field(&input, '\0');
    upstream_reply = input;
    runtime.embedder = embedders[back_end];
    config.upstream.n_urls = back_end == UPSTREAM;
    json_t *replies = post(to, body);
    assert(received.status == 200 || received.status == 400 || back_end == UPSTREAM);
    check_count(body, json_array_get(replies, 0));
    json_decref(replies);
    return 0;
}
