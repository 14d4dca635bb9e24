/* forward.c: T is the number of rows in the step, and D the hidden size. */
#include "model/forward.h"

#include <assert.h>

#include "model/activations.h"
#include "model/draft/passes.h"
#include "model/layer.h"
#include "model/vision/vision.h"

typedef struct {
    rf_backend *be; /* the back end that allocated `memory` */
    float *memory;
    size_t n_floats;
    int n_records; /* how many of the runner's are this stage's */
} stage_memory;

struct rf_runner {
    const rf_model *model;
    stage_memory stages[RF_MAX_GPUS];
    RF_ARRAY(float) carried; /* activations on their way to the next stage */
    RF_ARRAY(rf_batch_span) spans;
    RF_ARRAY(rf_token) tokens;
    RF_ARRAY(int) probe_heads;
    RF_ARRAY(float) probe_weights;
    RF_ARRAY(rf_delta_record) records; /* of the latest step, if it was speculative */
    bool is_paused[RF_N_HEAD_KINDS];
};

/* One call of rf_forward. */
typedef struct {
    rf_runner *runner;
    const rf_model *model;
    const rf_batch_item *items;
    const rf_kv_pool *kv_pool;
    const rf_probe *probe;
    rf_step_size size;

    /* Those of the stage that is running. */
    rf_backend *be;
    rf_layer_pass pass;
    rf_activations a;
} step;

static bool updates_head(const step *s, rf_draft_head_kind kind)
{
    return s->model->draft_heads[kind] && !(s->runner->is_paused[kind] && s->size.n_rows <= RF_EXACT_ROWS);
}

/* Copies x into `taps` if a DFlash head reads this layer's output. */
static void save_tap(const step *s, int layer)
{
    const rf_model *dflash = s->model->draft_heads[RF_HEAD_DFLASH];
    for (int i = 0; updates_head(s, RF_HEAD_DFLASH) && i < dflash->config.head.n_inputs; i++)
        if (dflash->config.head.taps[i] == layer)
            s->be->norm_into(s->be, s->a.taps, i * s->a.x.n_cols, s->a.x, (rf_norm){0});
}

static bool last_output_is_used(const step *s)
{
    return s->size.n_logits || s->size.wants_hidden || rf_draft_heads_read_every_step(s->model);
}

/* Replaces the rows of x that belong to an image. */
static void put_image_rows(const step *s, const rf_batch_item *item, int first_row)
{
    int first = 0, n_rows = 0;
    while (first < item->n_tokens && !rf_is_image_token(item->tokens[first]))
        first++;
    while (first + n_rows < item->n_tokens && rf_is_image_token(item->tokens[first + n_rows]))
        n_rows++;
    rf_tensor rows = rf_rows_of(s->a.x, first_row + first, n_rows);
    s->be->upload(s->be, rows.data, item->image_rows, rf_bytes_of(rows));
}

/* Starts a step on one stage, which has its own part of each sequence's state. */
static void begin_on(const rf_runner *runner, const rf_batch_item *items, int stage)
{
    rf_backend *be = runner->stages[stage].be;
    for (size_t i = 0; i < runner->spans.n; i++)
        runner->spans.items[i].recurrent = rf_seq_state(items[i].seq, stage);
    be->begin(be, runner->spans.items, (int)runner->spans.n);
}

static void begin_stage(step *s, int stage)
{
    rf_runner *runner = s->runner;
    rf_stage_pass on_stage = rf_stage_pass_start(&s->model->weights, stage);
    rf_activations_lay_out(&s->a, &on_stage, runner->stages[stage].memory, s->model, s->size);
    s->be = on_stage.be;
    s->pass = rf_layer_pass_start(s->model, s->kv_pool, s->a.x, s->a.scratch);
    s->pass.stage = on_stage;
    s->pass.layer_inputs = s->a.layer_inputs;
    s->pass.probe = s->probe;
    s->pass.probe_heads = runner->probe_heads.items;
    s->pass.probe_weights = s->a.probe_weights;
    if (s->size.speculative) {
        s->pass.records = RF_END(&runner->records);
        s->pass.record_memory = (rf_bump){s->a.records, 0};
    }
    begin_on(runner, s->items, stage);
}

static bool finish_stage(step *s, rf_error *err)
{
    s->runner->stages[s->pass.stage.stage].n_records = s->pass.n_records;
    s->runner->records.n += s->pass.n_records;
    return rf_stage_finish(&s->pass.stage, err);
}

/* The activations go through host memory, so the GPUs need no access to each other. */
static bool move_to_next_stage(step *s, rf_error *err)
{
    float *carried = s->runner->carried.items;
    s->be->download(s->be, carried, s->a.x.data, s->a.n_carried * sizeof *carried);
    if (!finish_stage(s, err))
        return false;
    begin_stage(s, s->pass.stage.stage + 1);
    s->be->upload(s->be, s->a.x.data, carried, s->a.n_carried * sizeof *carried);
    return true;
}

static bool run_layers(step *s, rf_error *err)
{
    const rf_model *model = s->model;
    /* Layers that share keys and values leave nothing behind, so they run only if their results are read. */
    int n_layers = model->weights.n_layers;
    if (!last_output_is_used(s) && !s->probe)
        n_layers = RF_MIN(n_layers, model->config.n_layers - model->config.n_shared_kv_layers);

    for (int layer = 0; layer < n_layers; layer++) {
        if (model->weights.layers[layer].stage != s->pass.stage.stage && !move_to_next_stage(s, err))
            return false;
        rf_run_layer(&s->pass, layer, layer + 1 < n_layers || last_output_is_used(s));
        save_tap(s, layer);
    }
    return true;
}

/* Rows of `head_input` that belong to one batch item, and where their logits go on the host. */
typedef struct {
    int first_row, n_rows;
    float *logits;
} logit_rows;

/* logits = W_head norm(head_input) */
static void run_head(const step *s, const logit_rows *groups, int n_groups, int n_rows)
{
    rf_projection head = {rf_rows_of(s->a.logits, 0, n_rows), rf_output_head(s->model)};
    rf_stage_linear(&s->pass.stage, &head, 1, rf_rows_of(s->a.head_input, 0, n_rows), s->model->weights.final_norm);
    if (s->model->config.logit_softcap != 0)
        s->be->activate(s->be, head.out, &(rf_elementwise){RF_FN_SOFTCAP, .cap = s->model->config.logit_softcap});
    for (int i = 0; i < n_groups; i++) {
        rf_tensor logits = rf_rows_of(head.out, groups[i].first_row, groups[i].n_rows);
        s->be->download(s->be, groups[i].logits, logits.data, rf_bytes_of(logits));
    }
}

/* Gathers the wanted rows of x into `head_input`, and runs the head whenever that is full. */
static void compute_logits(const step *s, const rf_batch_item *items, int n_items)
{
    logit_rows groups[RF_HEAD_ROWS];
    int n_groups = 0, n_gathered = 0;
    for (int i = 0; i < n_items; i++) {
        const rf_batch_span *span = &s->runner->spans.items[i];
        int first_wanted = span->first_row + span->n_rows - items[i].n_logits;
        for (int n_done = 0; n_done < items[i].n_logits;) {
            int n_rows = RF_MIN(items[i].n_logits - n_done, RF_HEAD_ROWS - n_gathered);
            rf_tensor wanted = rf_rows_of(s->a.x, first_wanted + n_done, n_rows);
            s->be->copy(s->be, rf_rows_of(s->a.head_input, n_gathered, n_rows).data, wanted.data, rf_bytes_of(wanted));
            float *logits = items[i].logits + (size_t)n_done * s->model->config.n_vocab;
            groups[n_groups++] = (logit_rows){n_gathered, n_rows, logits};
            n_done += n_rows;
            n_gathered += n_rows;
            if (n_gathered == RF_HEAD_ROWS) {
                run_head(s, groups, n_groups, n_gathered);
                n_groups = n_gathered = 0;
            }
        }
    }
    if (n_gathered)
        run_head(s, groups, n_groups, n_gathered);
}

static void download_hidden(const step *s, const rf_batch_item *items, int n_items)
{
    s->be->norm_into(s->be, s->a.hidden, 0, s->a.x, s->model->weights.final_norm);
    for (int i = 0; i < n_items; i++) {
        rf_tensor rows = rf_rows_of(s->a.hidden, s->runner->spans.items[i].first_row, items[i].n_tokens);
        if (items[i].hidden)
            s->be->download(s->be, items[i].hidden, rows.data, rf_bytes_of(rows));
    }
}

/* Each row of `probe_weights` covers all the sequences. This splits the rows among the batch items. */
static void download_probe_weights(const step *s, const rf_batch_item *items, int n_items)
{
    float *weights = s->runner->probe_weights.items;
    s->be->download(s->be, weights, s->a.probe_weights.data, rf_bytes_of(s->a.probe_weights));
    for (int h = 0; h < s->size.n_probe_heads; h++)
        for (int i = 0; i < n_items; i++) {
            size_t length = items[i].seq->n_tokens + items[i].n_tokens;
            if (items[i].mass)
                memcpy(items[i].mass + h * length, weights, length * sizeof *weights);
            weights += length;
        }
}

/* Turns the batch items into the step's spans and token ids, and reserves their pages. */
static bool prepare_batch(step *s, const rf_batch_item *items, int n_items, rf_error *err)
{
    rf_runner *runner = s->runner;
    int n_vocab = s->model->config.n_vocab;
    runner->spans.n = runner->tokens.n = runner->records.n = 0;
    for (const rf_batch_item *item = items; item < items + n_items; item++) {
        rf_seq *seq = item->seq;
        assert(seq->kv_pool == s->kv_pool && item->n_tokens > 0);
        assert(item->n_logits <= item->n_tokens && item->n_probe <= item->n_tokens);
        if (!rf_seq_reserve(seq, item->n_tokens, err) || !rf_array_reserve(&runner->tokens, item->n_tokens, err))
            return false;
        for (int t = 0; t < item->n_tokens; t++) {
            bool is_image = item->image_rows && rf_is_image_token(item->tokens[t]);
            rf_token token = is_image ? s->model->vision->spec.pad : item->tokens[t];
            if (token < 0 || token >= n_vocab)
                return rf_fail(err, RF_ERR_INPUT, "there is no token %d in this model; its ids run from 0 to %d", token,
                               n_vocab - 1);
            runner->tokens.items[runner->tokens.n++] = token;
        }
        rf_batch_span span = rf_seq_span(seq, s->size.n_rows, item->n_tokens);
        span.n_probe_rows = item->n_probe;
        if (!rf_array_push(&runner->spans, span, err))
            return false;
        s->size.n_rows += item->n_tokens;
        s->size.n_logits += item->n_logits;
        s->size.wants_hidden |= item->hidden != NULL;
        s->size.n_attended += seq->n_tokens + item->n_tokens;
    }
    return rf_array_reserve(&runner->records, s->model->config.n_layers, err);
}

static bool prepare_probe(step *s, rf_error *err)
{
    rf_runner *runner = s->runner;
    const rf_weights *weights = &s->model->weights;
    runner->probe_heads.n = 0;
    for (int i = 0; i < s->size.n_probe_heads; i++) {
        rf_head head = s->probe->heads[i];
        assert(head.layer < weights->n_layers && weights->layers[head.layer].spec.mixer == RF_MIXER_ATTENTION);
        assert(head.head < weights->layers[head.layer].spec.n_heads);
        assert(i == 0 || s->probe->heads[i - 1].layer <= head.layer);
        if (!rf_array_push(&runner->probe_heads, head.head, err))
            return false;
    }
    return rf_array_reserve(&runner->probe_weights, (size_t)s->size.n_probe_heads * s->size.n_attended, err);
}

static void free_activations(stage_memory *stage)
{
    if (stage->memory)
        stage->be->free(stage->be, stage->memory);
    stage->memory = NULL;
    stage->n_floats = 0;
}

static float *reserve_activations(rf_runner *runner, int index, size_t n_floats, rf_error *err)
{
    stage_memory *stage = &runner->stages[index];
    rf_backend *be = runner->model->weights.placement.stages[index].be;
    if (n_floats > stage->n_floats || stage->be != be) {
        free_activations(stage);
        stage->be = be;
        stage->memory = be->alloc(be, n_floats * sizeof(float), err);
        if (stage->memory)
            stage->n_floats = n_floats;
    }
    return stage->memory;
}

float *rf_runner_scratch(rf_runner *runner, size_t n_floats, rf_error *err)
{
    return reserve_activations(runner, runner->model->weights.placement.n_stages - 1, n_floats, err);
}

static bool allocate_activations(step *s, rf_error *err)
{
    int n_stages = s->model->weights.placement.n_stages;
    size_t n_floats = rf_activations_lay_out(&s->a, &(rf_stage_pass){0}, NULL, s->model, s->size);
    for (int stage = 0; stage < n_stages; stage++)
        if (!reserve_activations(s->runner, stage, n_floats, err))
            return false;
    return n_stages == 1 || rf_array_reserve(&s->runner->carried, s->a.n_carried, err);
}

static void update_draft_heads(const step *s)
{
    const rf_runner *runner = s->runner;
    rf_target_step done = {s->kv_pool, runner->spans.items, (int)runner->spans.n, runner->tokens.items, s->a.x,
                           s->a.taps};
    for (rf_draft_head_kind kind = 0; kind < RF_N_HEAD_KINDS; kind++) {
        if (s->model->draft_heads[kind])
            rf_draft_head_clear_new_pages(s->model->draft_heads[kind], &done);
        if (updates_head(s, kind))
            rf_draft_head_update(s->model, kind, &done, s->a.scratch);
    }
}

static bool run_step(rf_runner *runner, const rf_batch_item *items, int n_items, const rf_probe *probe,
                     bool speculative, rf_error *err)
{
    const rf_model *model = runner->model;
    assert(n_items > 0 && model->weights.be);
    step s = {
        .runner = runner,
        .model = model,
        .items = items,
        .kv_pool = items[0].seq->kv_pool,
        .probe = probe,
        .size = {.n_probe_heads = probe ? probe->n_heads : 0, .speculative = speculative},
    };
    if (!prepare_batch(&s, items, n_items, err) || !prepare_probe(&s, err) || !allocate_activations(&s, err))
        return false;
    assert(model->weights.head || !s.size.n_logits);
    assert(!speculative || s.size.n_rows <= RF_EXACT_ROWS);

    begin_stage(&s, 0);
    rf_embed_input(&s.pass, runner->tokens.items);
    for (int i = 0; i < n_items; i++)
        if (items[i].image_rows)
            put_image_rows(&s, &items[i], runner->spans.items[i].first_row);
    if (!run_layers(&s, err))
        return false;
    if (last_output_is_used(&s))
        update_draft_heads(&s);
    compute_logits(&s, items, n_items);
    if (s.size.wants_hidden)
        download_hidden(&s, items, n_items);
    if (s.size.n_probe_heads)
        download_probe_weights(&s, items, n_items);
    return finish_stage(&s, err);
}

bool rf_forward(rf_runner *runner, const rf_batch_item *items, int n_items, const rf_probe *probe, rf_error *err)
{
    if (!run_step(runner, items, n_items, probe, false, err))
        return false;
    for (int i = 0; i < n_items; i++)
        rf_seq_advance(items[i].seq, items[i].n_tokens);
    return true;
}

bool rf_forward_speculative(rf_runner *runner, const rf_batch_item *items, int n_items, rf_error *err)
{
    return run_step(runner, items, n_items, NULL, true, err);
}

/* Only the delta nets have work to do. The rejected tokens' keys and values lie past the end of their sequence, where
 * the next step overwrites them. */
bool rf_forward_commit(rf_runner *runner, const rf_batch_item *items, const int *n_kept, int n_items, rf_error *err)
{
    for (int i = 0; i < n_items; i++) {
        assert(n_kept[i] > 0 && n_kept[i] <= items[i].n_tokens);
        runner->spans.items[i].n_rows = n_kept[i];
        rf_seq_advance(items[i].seq, n_kept[i]);
    }
    const rf_delta_record *records = runner->records.items;
    for (int i = 0; records < RF_END(&runner->records); i++) {
        const stage_memory *stage = &runner->stages[i];
        if (!stage->n_records)
            continue;
        begin_on(runner, items, i);
        stage->be->delta_replay(stage->be, records, stage->n_records);
        if (!stage->be->finish(stage->be, err))
            return false;
        records += stage->n_records;
    }
    return true;
}

rf_runner *rf_runner_new(const rf_model *model, rf_error *err)
{
    rf_runner *runner = rf_alloc(1, sizeof *runner, err);
    if (runner)
        runner->model = model;
    return runner;
}

void rf_runner_pause_head(rf_runner *runner, rf_draft_head_kind kind, bool is_paused)
{
    runner->is_paused[kind] = is_paused;
}

void rf_runner_trim(rf_runner *runner)
{
    for (stage_memory *stage = runner->stages; stage < runner->stages + RF_MAX_GPUS; stage++) {
        free_activations(stage);
        if (stage->be)
            stage->be->trim(stage->be);
    }
}

void rf_runner_free(rf_runner *runner)
{
    if (!runner)
        return;
    for (int stage = 0; stage < RF_MAX_GPUS; stage++)
        free_activations(&runner->stages[stage]);
    free(runner->carried.items);
    free(runner->spans.items);
    free(runner->tokens.items);
    free(runner->probe_heads.items);
    free(runner->probe_weights.items);
    free(runner->records.items);
    free(runner);
}

const rf_model *rf_runner_model(const rf_runner *runner)
{
    return runner->model;
}
