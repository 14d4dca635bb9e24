/* layer.c: T is the number of rows in the step, D the hidden size, H the number of query heads, and P the size of
 * a layer's own input. */
#include "model/layer.h"

#include <math.h>

/* A layer's activations. Those that it has no use for are empty. */
typedef struct {
    rf_tensor q;     /* [T, H head_dim], twice as wide if gated */
    rf_tensor k, v;  /* [T, KV heads head_dim] */
    rf_tensor gates; /* [T, H head_dim], from a gate matrix */
    rf_delta_input delta;
    rf_tensor mixer_out; /* the output of attention or of the delta net, before its projection */

    rf_tensor result;     /* [T, D]: a sublayer's output, before its post-norm */
    rf_tensor branch;     /* [T, D]: that of the dense FFN, or of the experts beside it */
    rf_tensor input_gate; /* [T, P] */

    /* DFlash2 */
    rf_tensor normed;  /* [T, D] */
    rf_tensor varying; /* [T, 2 lags groups]: the part of the convolutions' kernels that depends on the input */
    rf_tensor wrapped; /* [2 T, D]: a sublayer's input, then its output */
} layer_scratch;

static void alloc_kv(layer_scratch *s, rf_bump *from, const rf_layer_spec *spec, int T)
{
    int n_cols = spec->shares_kv ? 0 : spec->n_kv_heads * spec->head_dim;
    s->k = rf_bump_alloc(from, T, n_cols);
    s->v = spec->v_is_k ? s->k : rf_bump_alloc(from, T, n_cols);
}

/* The inputs of a delta net that its state depends on. */
static void alloc_delta_record(rf_delta_input *in, rf_bump *from, const rf_model_config *c, int T)
{
    in->mixed = rf_bump_alloc(from, T, rf_delta_channels(c));
    in->a = rf_bump_alloc(from, T, c->n_value_heads);
    in->b = rf_bump_alloc(from, T, c->n_value_heads);
}

static layer_scratch alloc_scratch(rf_bump *from, const rf_model_config *c, const rf_layer_spec *spec, int T)
{
    layer_scratch s = {0};
    if (spec->mixer == RF_MIXER_ATTENTION) {
        s.q = rf_bump_alloc(from, T, rf_query_size(spec));
        alloc_kv(&s, from, spec, T);
        if (spec->has_gate_matrix)
            s.gates = rf_bump_alloc(from, T, spec->n_heads * spec->head_dim);
        s.mixer_out = rf_bump_alloc(from, T, spec->n_heads * spec->head_dim);
    } else {
        alloc_delta_record(&s.delta, from, c, T);
        s.delta.z = rf_bump_alloc(from, T, c->n_value_heads * c->value_dim);
        s.mixer_out = rf_bump_alloc(from, T, c->n_value_heads * c->value_dim);
    }
    if (spec->has_post_norms)
        s.result = rf_bump_alloc(from, T, c->hidden_size);
    if (spec->ffn == RF_FFN_DENSE_AND_EXPERTS)
        s.branch = rf_bump_alloc(from, T, c->hidden_size);
    s.input_gate = rf_bump_alloc(from, T, c->layer_input_size);
    if (spec->convolved) {
        s.normed = rf_bump_alloc(from, T, c->hidden_size);
        s.varying = rf_bump_alloc(from, T, 2 * c->head.n_lags * c->head.n_groups);
        s.wrapped = rf_bump_alloc(from, 2 * T, c->hidden_size);
    }
    return s;
}

size_t rf_layer_scratch_floats(const rf_model_config *config, int n_rows)
{
    size_t most = (size_t)n_rows * RF_MAX(config->hidden_size, rf_all_layer_inputs(config)); /* for rf_embed_input */
    for (int layer = 0; layer < config->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(config, layer);
        rf_bump counter = {0};
        alloc_scratch(&counter, config, &spec, n_rows);
        most = RF_MAX(most, counter.n_floats);
    }
    return most;
}

size_t rf_store_kv_scratch_floats(const rf_model_config *config, int n_rows)
{
    size_t most = 0;
    for (int layer = 0; layer < config->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(config, layer);
        rf_bump counter = {0};
        alloc_kv(&(layer_scratch){0}, &counter, &spec, n_rows);
        most = RF_MAX(most, counter.n_floats);
    }
    return most;
}

size_t rf_delta_record_floats(const rf_model_config *config, int n_rows)
{
    rf_bump counter = {0};
    for (int layer = 0; layer < config->n_layers; layer++)
        if (!rf_layer_attends(config, layer))
            alloc_delta_record(&(rf_delta_input){0}, &counter, config, n_rows);
    return counter.n_floats;
}

/* Sublayers */

/* The operands of a mixer or an FFN, which computes out += f(norm(in)). */
typedef struct {
    rf_tensor out, in;
    rf_norm norm;
} sublayer;

/* out += conv(x), with the convolution before the sublayer (side 0) or the one after it (side 1). */
static void convolve_add(const rf_layer_pass *p, const layer_scratch *s, rf_tensor out, rf_tensor x,
                         const rf_convolutions *convs, int side)
{
    rf_backend *be = p->stage.be;
    const rf_draft_head_config *head = &p->model->config.head;
    rf_convolution conv = {
        .n_lags = head->n_lags,
        .n_groups = head->n_groups,
        .base = convs->base + (size_t)side * head->n_lags * x.n_cols,
        .varying = s->varying,
        .first_col = side * head->n_lags * head->n_groups,
    };
    be->convolve_add(be, out, x, &conv);
}

/* Between begin_sublayer and end_sublayer, f computes x += f(norm(x)), or with convolutions
 * x += conv_1(f(conv_0(norm(x)))). */
static sublayer begin_sublayer(const rf_layer_pass *p, const layer_scratch *s, rf_norm norm,
                               const rf_convolutions *convs)
{
    if (!convs->base)
        return (sublayer){p->x, p->x, norm};
    rf_backend *be = p->stage.be;
    int T = p->x.n_rows;
    sublayer inner = {.out = rf_rows_of(s->wrapped, T, T), .in = rf_rows_of(s->wrapped, 0, T)};
    be->zero(be, s->wrapped.data, rf_bytes_of(s->wrapped));
    be->norm_into(be, s->normed, 0, p->x, norm);
    be->linear(be, &(rf_projection){s->varying, {.weight = convs->varying}}, 1, s->normed, (rf_norm){0});
    convolve_add(p, s, inner.in, s->normed, convs, 0);
    return inner;
}

static void end_sublayer(const rf_layer_pass *p, const layer_scratch *s, sublayer inner, const rf_convolutions *convs)
{
    if (convs->base)
        convolve_add(p, s, p->x, inner.out, convs, 1);
}

/* Mixers */

static rf_attention attention_of(const rf_layer_pass *p, int layer)
{
    const rf_layer *w = p->layer;
    return (rf_attention){
        .n_heads = w->spec.n_heads,
        .gated = w->spec.gated,
        .causal = !w->spec.bidirectional,
        .q_norm = w->q_norm,
        .k_norm = w->k_norm,
        .rope = w->rope,
        .kv = rf_kv_of_layer(p->kv_pool, p->model, layer),
        .window = w->spec.window,
        .scale = w->spec.score_scale,
        .v_norm = w->v_norm,
        .position_scale = w->spec.position_scale,
        .sinks = w->sinks,
    };
}

/* Records the attention weights of the probe's heads in this layer, which are adjacent in its list. */
static void probe_attention(const rf_layer_pass *p, int layer, rf_tensor q, const rf_attention *attention)
{
    rf_backend *be = p->stage.be;
    int first = 0, n_heads = 0;
    for (int i = 0; i < p->probe->n_heads; i++) {
        first += p->probe->heads[i].layer < layer;
        n_heads += p->probe->heads[i].layer == layer;
    }
    if (n_heads)
        be->attention_probe(be, rf_rows_of(p->probe_weights, first, n_heads), q, attention, p->probe_heads + first);
}

/* mixer_out = attend(W_q h, W_k h, W_v h), where h = norm(in). If the output is unused, only stores K and V. */
static void run_attention(rf_layer_pass *p, int layer, const layer_scratch *s, sublayer mixer, bool output_is_used)
{
    rf_backend *be = p->stage.be;
    const rf_layer *w = p->layer;
    rf_attention attention = attention_of(p, layer);
    attention.gates = s->gates.data;

    rf_projection inputs[] = {{s->q, w->q}, {s->k, w->k}, {s->v, w->v}, {s->gates, w->gate}};
    int n_inputs = 0;
    for (size_t i = 0; i < RF_COUNT(inputs); i++)
        if (inputs[i].linear.weight)
            inputs[n_inputs++] = inputs[i];
    rf_stage_linear(&p->stage, inputs, n_inputs, mixer.in, mixer.norm);
    be->rope_and_store(be, s->q, s->k, s->v, &attention);
    if (p->probe)
        probe_attention(p, layer, s->q, &attention);
    if (output_is_used)
        be->attend(be, s->mixer_out, s->q, &attention);
}

/* mixer_out = delta_net(W_mixed h, W_z h, W_a h, W_b h), where h = norm(in). */
static void run_delta_net(rf_layer_pass *p, const layer_scratch *s, sublayer mixer)
{
    rf_backend *be = p->stage.be;
    const rf_layer *w = p->layer;
    rf_delta_input in = s->delta;
    rf_delta_net net = w->delta;
    net.state_offset = p->state_offset;
    p->state_offset += p->kv_pool->layout.layer_state_bytes;
    if (p->records) {
        alloc_delta_record(&in, &p->record_memory, &p->model->config, p->x.n_rows);
        p->records[p->n_records++] = (rf_delta_record){net, in};
        net.speculative = true;
    }

    rf_projection inputs[] = {{in.mixed, w->mixed}, {in.z, w->z}, {in.a, w->a}, {in.b, w->b}};
    rf_stage_linear(&p->stage, inputs, RF_COUNT(inputs), mixer.in, mixer.norm);
    be->delta_net(be, s->mixer_out, &in, &net);
}

/* FFNs */

/* out += ffn(norm(in)). With post-norms, the operands overwrite `out` instead. */
static void run_ffn(rf_layer_pass *p, const rf_layer *w, const layer_scratch *s, sublayer ffn)
{
    rf_backend *be = p->stage.be;
    switch (w->spec.ffn) {
    case RF_FFN_DENSE:
        rf_stage_feed_forward(&p->stage, ffn.out, ffn.in, ffn.norm, w);
        break;
    case RF_FFN_EXPERTS:
        rf_stage_experts(&p->stage, ffn.out, ffn.in, ffn.norm, w);
        break;
    case RF_FFN_DENSE_AND_EXPERTS:
        rf_stage_feed_forward(&p->stage, s->branch, ffn.in, ffn.norm, w);
        be->norm_into(be, ffn.out, 0, s->branch, w->dense_post_norm);
        rf_stage_experts(&p->stage, s->branch, ffn.in, w->moe_norm, w);
        be->add(be, ffn.out, s->branch, w->moe_post_norm, NULL);
        break;
    }
}

/* result = W_proj (gelu(W_gate x) * the layer's own input) */
static void read_layer_input(const rf_layer_pass *p, int layer, const layer_scratch *s)
{
    rf_backend *be = p->stage.be;
    const rf_layer *w = p->layer;
    rf_elementwise gate = {RF_FN_GELU_TANH, .times = p->layer_inputs, .first_col = layer * s->input_gate.n_cols};
    be->linear(be, &(rf_projection){s->input_gate, w->input_gate}, 1, p->x, (rf_norm){0});
    be->activate(be, s->input_gate, &gate);
    be->linear(be, &(rf_projection){s->result, w->input_projection}, 1, s->input_gate, (rf_norm){0});
}

/* Layers */

/* The rest of a layer, once its mixer has run. */
static void finish_layer(rf_layer_pass *p, const layer_scratch *s, sublayer mixer)
{
    const rf_layer *w = p->layer;
    rf_stage_linear_add(&p->stage, mixer.out, s->mixer_out, w->out);
    end_sublayer(p, s, mixer, &w->around_mixer);

    sublayer ffn = begin_sublayer(p, s, w->ffn_norm, &w->around_ffn);
    run_ffn(p, w, s, ffn);
    end_sublayer(p, s, ffn, &w->around_ffn);
}

/* The same with post-norms. The last addition also applies the layer's output scale. */
static void finish_layer_with_post_norms(rf_layer_pass *p, int layer, const layer_scratch *s)
{
    rf_backend *be = p->stage.be;
    const rf_layer *w = p->layer;
    bool has_own_input = w->input_gate.weight != NULL;
    rf_stage_linear(&p->stage, &(rf_projection){s->result, w->out}, 1, s->mixer_out, (rf_norm){0});
    be->add(be, p->x, s->result, w->mixer_post_norm, NULL);

    run_ffn(p, w, s, (sublayer){s->result, p->x, w->ffn_norm});
    be->add(be, p->x, s->result, w->ffn_post_norm, has_own_input ? NULL : w->output_scale);
    if (!has_own_input)
        return;
    read_layer_input(p, layer, s);
    be->add(be, p->x, s->result, w->input_post_norm, w->output_scale);
}

rf_layer_pass rf_layer_pass_start(const rf_model *model, const rf_kv_pool *kv_pool, rf_tensor x, float *scratch)
{
    return (rf_layer_pass){model, kv_pool, x, scratch, .stage = rf_last_stage(model)};
}

static void run_layer(rf_layer_pass *p, int layer, bool output_is_used)
{
    const rf_layer *w = p->layer;
    layer_scratch s = alloc_scratch(&(rf_bump){p->scratch, 0}, &p->model->config, &w->spec, p->x.n_rows);

    sublayer mixer = begin_sublayer(p, &s, w->mixer_norm, &w->around_mixer);
    if (w->spec.mixer == RF_MIXER_ATTENTION)
        run_attention(p, layer, &s, mixer, output_is_used);
    else
        run_delta_net(p, &s, mixer);
    if (!output_is_used)
        return;
    if (w->spec.has_post_norms)
        finish_layer_with_post_norms(p, layer, &s);
    else
        finish_layer(p, &s, mixer);
}

void rf_run_layer(rf_layer_pass *p, int layer, bool output_is_used)
{
    rf_layer w = p->model->weights.layers[layer];
    const rf_host_block *block = w.host_blocks[RF_HOST_MATRICES];
    bool is_streamed = rf_stream_block(&p->stage, block, &w);
    p->layer = &w;
    run_layer(p, layer, output_is_used);
    p->layer = NULL;
    if (is_streamed)
        rf_release_streamed(&p->stage, block, &w);
}

void rf_store_layer_kv(rf_layer_pass *p, int layer, rf_norm norm)
{
    p->layer = &p->model->weights.layers[layer];
    rf_backend *be = p->stage.be;
    const rf_layer *w = p->layer;
    layer_scratch s;
    alloc_kv(&s, &(rf_bump){p->scratch, 0}, &w->spec, p->x.n_rows);
    rf_tensor no_queries = {s.k.data, s.k.n_rows, 0};
    rf_attention attention = attention_of(p, layer);
    attention.n_heads = 0;

    be->linear(be, (rf_projection[]){{s.k, w->k}, {s.v, w->v}}, 2, p->x, norm);
    be->rope_and_store(be, no_queries, s.k, s.v, &attention);
}

rf_stage_pass rf_last_stage(const rf_model *model)
{
    return rf_stage_pass_start(&model->weights, model->weights.placement.n_stages - 1);
}

void rf_embed_tokens(const rf_model *model, const rf_stage_pass *stage, rf_tensor x, const rf_token *tokens)
{
    rf_stage_embed(stage, x, model->weights.embedding, tokens, rf_scale_or_one(model->config.embedding_scale));
}

/* e = norm(W_proj x / sqrt(D)) + sqrt(P) table[token], where each layer's P values are normalised apart. The model
 * divides e by sqrt(2); that factor is in each layer's input_projection. */
static void embed_layer_inputs(const rf_layer_pass *p, const rf_token *tokens)
{
    const rf_weights *w = &p->model->weights;
    const rf_model_config *c = &p->model->config;
    rf_backend *be = p->stage.be;
    rf_tensor e = p->layer_inputs, projected = {p->scratch, e.n_rows, e.n_cols};
    rf_linear projection = {w->input_projection, .scale = 1 / sqrtf((float)c->hidden_size)};
    rf_stage_embed(&p->stage, e, w->input_table, tokens, sqrtf((float)c->layer_input_size));
    be->linear(be, &(rf_projection){projected, projection}, 1, p->x, (rf_norm){0});

    e.n_rows = projected.n_rows = p->x.n_rows * c->n_layers;
    e.n_cols = projected.n_cols = c->layer_input_size;
    be->add(be, e, projected, w->input_norm, NULL);
}

void rf_embed_input(const rf_layer_pass *p, const rf_token *tokens)
{
    const rf_weights *w = &p->model->weights;
    if (w->first_norm.weight) {
        rf_tensor raw = {p->scratch, p->x.n_rows, p->x.n_cols};
        rf_embed_tokens(p->model, &p->stage, raw, tokens);
        p->stage.be->norm_into(p->stage.be, p->x, 0, raw, w->first_norm);
    } else {
        rf_embed_tokens(p->model, &p->stage, p->x, tokens);
    }
    if (w->input_table)
        embed_layer_inputs(p, tokens);
}

rf_linear rf_output_head(const rf_model *model)
{
    const rf_model_config *c = &model->config;
    float scale = rf_scale_or_one(c->logit_scale) / rf_scale_or_one(c->logit_divisor);
    return (rf_linear){.weight = model->weights.head, .scale = scale};
}
