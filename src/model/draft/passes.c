/* passes.c: the forward passes of draft heads. x is the target's residual stream, and h = norm(x) after its last layer.
 *
 * MTP. The input at position p is W_fusion [norm(embed(token p)) | norm(h at p - 1)], and the output predicts token
 * p + 1. Each further draft token is predicted from the previous one and the head's own h. The keys and values of draft
 * tokens are overwritten when the target reaches their positions.
 *
 * An assistant has the same input without the two norms, and projects its own h to the target's size. Every draft token
 * is at the position p of the first, and attends to the target's keys and values before p. So its span is at p - 1, and
 * its RoPE has an offset of 1.
 *
 * DFlash. Every layer's keys and values at p are projected from norm(W_fusion [x at p after each tapped layer]). The
 * next token and a block of mask tokens run through the layers together, and each mask predicts one token.
 *
 * DFlash2 adds convolutions over the block around each sublayer, and a selector, which chooses among each row's top-k
 * tokens by how well they follow the previous choice. */
#include "model/draft/passes.h"

#include <assert.h>
#include <math.h>

#include "model/draft/head.h"
#include "model/layer.h"
#include "model/load/checkpoint.h"

static bool is_assistant(const rf_model *head)
{
    return head->config.head.target_size != 0;
}

/* MTP's inputs */

/* Up to `n_rows` rows of a sequence's ring of hidden states (sequence.h), starting with the state that precedes
 * `position`. Returns fewer where the ring wraps around. */
static rf_tensor ring_rows(const rf_kv_pool *kv_pool, const rf_batch_span *span, int hidden_size, int position,
                           int n_rows)
{
    rf_tensor ring = {(float *)((char *)span->recurrent + kv_pool->layout.hidden_offset), RF_EXACT_ROWS, hidden_size};
    int first = position % RF_EXACT_ROWS;
    return rf_rows_of(ring, first, RF_MIN(n_rows, RF_EXACT_ROWS - first));
}

/* Fills the first half of each row of `pair` [T, 2 D]. Overwrites `temporary` [T, D]. */
static void put_embeddings(const rf_model *head, rf_tensor pair, rf_tensor temporary, const rf_token *tokens)
{
    const rf_weights *w = &head->weights;
    rf_stage_pass stage = rf_last_stage(head);
    rf_embed_tokens(head, &stage, temporary, tokens);
    w->be->norm_into(w->be, pair, 0, temporary, w->embedding_norm);
}

/* Fills the second half of the rows of `pair` from `first_row` on. */
static void put_hidden_states(const rf_model *head, rf_tensor pair, int first_row, rf_tensor hidden)
{
    const rf_weights *w = &head->weights;
    w->be->norm_into(w->be, rf_rows_of(pair, first_row, hidden.n_rows), hidden.n_cols, hidden, w->hidden_norm);
}

/* x = W_fusion inputs */
static void fuse(const rf_model *head, rf_tensor x, rf_tensor inputs)
{
    const rf_weights *w = &head->weights;
    w->be->linear(w->be, &(rf_projection){x, {.weight = w->fusion}}, 1, inputs, (rf_norm){0});
}

/* Updating a head's keys and values after a step of the target */

typedef struct {
    rf_tensor x;    /* [T, D] */
    rf_tensor pair; /* MTP: [T, 2 D] */
    float *layer;
} update_scratch;

static size_t lay_out_update(update_scratch *s, float *memory, const rf_model *head, int T)
{
    const rf_model_config *c = &head->config;
    rf_bump from = {memory, 0};
    s->x = rf_bump_alloc(&from, T, rf_target_size(c));
    s->pair = rf_bump_alloc(&from, T, c->head.kind == RF_HEAD_MTP && !is_assistant(head) ? 2 * c->hidden_size : 0);
    s->layer = rf_bump_rest(&from);
    return from.n_floats + rf_store_kv_scratch_floats(c, T);
}

size_t rf_draft_update_floats(const rf_model *target, int n_rows)
{
    size_t most = 0;
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (target->draft_heads[kind]) {
            size_t n_floats = lay_out_update(&(update_scratch){0}, NULL, target->draft_heads[kind], n_rows);
            most = RF_MAX(most, n_floats);
        }
    return most;
}

/* Saves each span's last RF_EXACT_ROWS hidden states in its ring. That many let the sequence continue from any row of a
 * speculative step. */
static void save_hidden_states(rf_backend *be, const rf_target_step *step, rf_tensor hidden)
{
    for (const rf_batch_span *span = step->spans; span < step->spans + step->n_spans; span++)
        for (int row = RF_MAX(span->n_rows - RF_EXACT_ROWS, 0); row < span->n_rows;) {
            rf_tensor saved =
                ring_rows(step->kv_pool, span, hidden.n_cols, span->position + row + 1, span->n_rows - row);
            be->copy(be, saved.data, rf_rows_of(hidden, span->first_row + row, saved.n_rows).data, rf_bytes_of(saved));
            row += saved.n_rows;
        }
}

/* Fills `pair` for the step, and then saves its hidden states. */
static void make_mtp_inputs(const rf_model *head, const rf_model *target, const rf_target_step *step,
                            const update_scratch *s)
{
    rf_backend *be = head->weights.be;
    int D = s->x.n_cols;
    put_embeddings(head, s->pair, s->x, step->tokens);
    be->norm_into(be, s->x, 0, step->x, target->weights.final_norm);
    for (const rf_batch_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        put_hidden_states(head, s->pair, span->first_row, ring_rows(step->kv_pool, span, D, span->position, 1));
        put_hidden_states(head, s->pair, span->first_row + 1, rf_rows_of(s->x, span->first_row, span->n_rows - 1));
    }
    save_hidden_states(be, step, s->x);
}

void rf_draft_head_clear_new_pages(const rf_model *head, const rf_target_step *step)
{
    rf_backend *be = head->weights.be;
    for (const rf_batch_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        int last = span->position + span->n_rows - 1;
        bool begins_page = last - last % RF_PAGE_TOKENS >= span->position;
        for (int layer = 0; begins_page && !is_assistant(head) && layer < head->weights.n_layers; layer++) {
            rf_kv kv = rf_kv_of_layer(step->kv_pool, head, layer);
            char *page = (char *)kv.base + rf_page_id(span, kv.page_group, last) * kv.page_stride;
            be->zero(be, page, be->kv_page_bytes(be, kv.shape));
        }
    }
}

void rf_draft_head_update(const rf_model *target, rf_draft_head_kind kind, const rf_target_step *step, float *memory)
{
    const rf_model *head = target->draft_heads[kind];
    const rf_weights *w = &head->weights;
    bool is_mtp = kind == RF_HEAD_MTP;
    update_scratch s;
    lay_out_update(&s, memory, head, step->x.n_rows);
    if (is_assistant(head)) {
        w->be->norm_into(w->be, s.x, 0, step->x, target->weights.final_norm);
        save_hidden_states(w->be, step, s.x);
        return;
    }
    if (is_mtp)
        make_mtp_inputs(head, target, step, &s);
    fuse(head, s.x, is_mtp ? s.pair : step->taps);

    rf_layer_pass pass = rf_layer_pass_start(head, step->kv_pool, s.x, s.layer);
    for (int layer = 0; layer < w->n_layers; layer++)
        rf_store_layer_kv(&pass, layer, is_mtp ? w->layers[layer].mixer_norm : w->hidden_norm);
}

bool rf_draft_heads_read_every_step(const rf_model *target)
{
    const rf_model *mtp = target->draft_heads[RF_HEAD_MTP];
    return target->draft_heads[RF_HEAD_DFLASH] || (mtp && !is_assistant(mtp));
}

/* Proposing draft tokens */

typedef struct {
    const rf_model *head;
    const rf_kv_pool *kv_pool;
    rf_backend *be;
    rf_stage_pass stage;

    rf_tensor x, normed;   /* [T, D] */
    rf_tensor logits;      /* [T, the whole or the short vocabulary] */
    rf_top_token *top;     /* [T, candidates] */
    rf_tensor pair;        /* MTP: [T, 2 D], with the target's D */
    rf_tensor target_rows; /* MTP: [T, the target's D] */
    rf_tensor contexts;    /* DFlash2: [T, selector rank] */
    float *layer_scratch;
} draft_pass;

static int count_candidates(const rf_model *head)
{
    return RF_MAX(head->config.head.n_candidates, 1);
}

static size_t lay_out_pass(draft_pass *p, float *memory, int T)
{
    const rf_model_config *c = &p->head->config;
    int top_floats = count_candidates(p->head) * (int)(sizeof *p->top / sizeof(float));
    rf_bump from = {memory, 0};
    p->x = rf_bump_alloc(&from, T, c->hidden_size);
    p->normed = rf_bump_alloc(&from, T, c->hidden_size);
    p->logits = rf_bump_alloc(&from, T, c->n_vocab);
    p->top = (rf_top_token *)rf_bump_alloc(&from, T, top_floats).data;
    p->pair = rf_bump_alloc(&from, T, 2 * rf_target_size(c));
    p->target_rows = rf_bump_alloc(&from, T, rf_target_size(c));
    p->contexts = rf_bump_alloc(&from, T, c->head.selector_rank);
    p->layer_scratch = rf_bump_rest(&from);
    return from.n_floats + rf_layer_scratch_floats(c, T);
}

size_t rf_draft_propose_floats(const rf_model *head)
{
    return lay_out_pass(&(draft_pass){.head = head}, NULL, RF_EXACT_ROWS);
}

/* Runs x through the head's layers, and leaves its final norm in `normed`. */
static void run_layers(const draft_pass *p)
{
    rf_layer_pass pass = rf_layer_pass_start(p->head, p->kv_pool, p->x, p->layer_scratch);
    for (int layer = 0; layer < p->head->weights.n_layers; layer++)
        rf_run_layer(&pass, layer, true);
    p->be->norm_into(p->be, p->normed, 0, p->x, p->head->weights.final_norm);
}

/* Computes the logits and the selector's contexts of `hidden`, and downloads each row's top tokens into `top`. */
static void predict(const draft_pass *p, rf_tensor hidden, rf_top_token *top)
{
    const rf_weight *selector = p->head->weights.selector;
    int n_rows = hidden.n_rows, n_top = count_candidates(p->head);
    rf_projection outputs[] = {{rf_rows_of(p->logits, 0, n_rows), rf_output_head(p->head)},
                               {rf_rows_of(p->contexts, 0, n_rows), {.weight = selector}}};
    rf_stage_linear(&p->stage, outputs, selector ? 2 : 1, hidden, (rf_norm){0});
    p->be->top_k(p->be, p->top, n_top, outputs[0].out);
    p->be->download(p->be, top, p->top, sizeof *top * n_rows * n_top);
}

static void download_logits(const draft_pass *p, const rf_draft_request *request, int first_token, rf_tensor logits)
{
    if (request->logits)
        p->be->download(p->be, request->logits + (size_t)first_token * logits.n_cols, logits.data, rf_bytes_of(logits));
}

/* Returns whether the request wants another token. If the head's output is NaN, the probability is 0. */
static bool deliver_token(const rf_draft_request *request, rf_top_token token)
{
    float probability = token.log_prob < 1 ? fminf(expf(token.log_prob), 1) : 0;
    return request->take(request->context, token.id, probability);
}

/* The hidden states that the head's last step gives to its next. */
static rf_tensor own_hidden_states(const draft_pass *p)
{
    const rf_weight *to_target = p->head->weights.to_target;
    if (!to_target)
        return p->normed;
    p->be->linear(p->be, &(rf_projection){p->target_rows, {.weight = to_target}}, 1, p->normed, (rf_norm){0});
    return p->target_rows;
}

/* MTP makes one token a step, with a row for each request. A finished request keeps its row, which costs less than
 * compacting the batch. */
static bool propose_mtp(const draft_pass *p, const rf_draft_request *requests, int n_requests, rf_error *err)
{
    rf_batch_span spans[RF_EXACT_ROWS];
    rf_token tokens[RF_EXACT_ROWS];
    rf_top_token top[RF_EXACT_ROWS];
    bool is_done[RF_EXACT_ROWS] = {0};
    int n_done = 0;
    for (int i = 0; i < n_requests; i++) {
        spans[i] = rf_seq_span(requests[i].seq, i, 1);
        tokens[i] = requests[i].token;
        rf_tensor saved = ring_rows(p->kv_pool, &spans[i], p->target_rows.n_cols, spans[i].position, 1);
        put_hidden_states(p->head, p->pair, i, saved);
        if (is_assistant(p->head) && spans[i].position == 0) { /* it has nothing to attend to, so it drafts nothing */
            is_done[i] = true;
            n_done++;
        } else if (is_assistant(p->head)) {
            spans[i].position--;
        }
    }
    for (int n_made = 0; n_done < n_requests; n_made++) {
        p->be->begin(p->be, spans, n_requests);
        if (n_made)
            put_hidden_states(p->head, p->pair, 0, own_hidden_states(p));
        put_embeddings(p->head, p->pair, p->target_rows, tokens);
        fuse(p->head, p->x, p->pair);
        run_layers(p);
        predict(p, p->normed, top);
        for (int i = 0; i < n_requests; i++)
            if (!is_done[i])
                download_logits(p, &requests[i], n_made, rf_rows_of(p->logits, i, 1));
        if (!rf_stage_finish(&p->stage, err))
            return false;

        for (int i = 0; i < n_requests; i++) {
            tokens[i] = top[i].id;
            if (!is_assistant(p->head))
                spans[i].position++;
            if (is_done[i])
                continue;
            bool wants_more = deliver_token(&requests[i], top[i]);
            is_done[i] = !wants_more || n_made + 1 == requests[i].n_wanted;
            n_done += is_done[i];
        }
    }
    return true;
}

/* DFlash2's selector. A candidate's score is its logit + sum(predecessors[previous] context successors[candidate]).
 * Returns the best candidate, with its log probability under the softmax of those scores. */
static rf_top_token select_candidate(const rf_model *head, const rf_top_token *candidates, rf_token previous,
                                     const float *context)
{
    const rf_model_tensors *tensors = &head->checkpoint->tensors;
    const rf_model_tensor *predecessors = rf_model_tensors_with(tensors, RF_TENSOR_PREDECESSORS);
    const rf_model_tensor *successors = rf_model_tensors_with(tensors, RF_TENSOR_SUCCESSORS);
    size_t rank = head->config.head.selector_rank;
    int n_candidates = head->config.head.n_candidates, best = 0;
    float query[RF_MAX_SELECTOR_RANK], key[RF_MAX_SELECTOR_RANK], scores[RF_MAX_TOP_K] = {0}, total = 0;
    rf_model_tensor_decode(predecessors, 0, previous * rank, rank, query);
    for (int i = 0; i < n_candidates; i++) {
        rf_model_tensor_decode(successors, 0, candidates[i].id * rank, rank, key);
        scores[i] = candidates[i].log_prob;
        for (size_t r = 0; r < rank; r++)
            scores[i] += query[r] * context[r] * key[r];
        if (scores[i] > scores[best])
            best = i;
    }
    for (int i = 0; i < n_candidates; i++)
        total += expf(scores[i] - scores[best]);
    return (rf_top_token){candidates[best].id, -logf(total)};
}

/* DFlash runs its whole block even if few tokens are wanted, because its rows may attend to later rows. */
static bool propose_dflash(const draft_pass *p, const rf_draft_request *request, rf_error *err)
{
    const rf_draft_head_config *c = &p->head->config.head;
    rf_batch_span span = rf_seq_span(request->seq, 0, c->reach);
    rf_token tokens[RF_EXACT_ROWS] = {request->token};
    rf_top_token top[RF_EXACT_ROWS * RF_MAX_TOP_K];
    float contexts[RF_EXACT_ROWS * RF_MAX_SELECTOR_RANK];
    for (int i = 1; i < c->reach; i++)
        tokens[i] = c->mask_token;

    p->be->begin(p->be, &span, 1);
    rf_embed_tokens(p->head, &p->stage, p->x, tokens);
    run_layers(p);
    predict(p, rf_rows_of(p->normed, 1, request->n_wanted), top);
    p->be->download(p->be, contexts, p->contexts.data, rf_bytes_of(rf_rows_of(p->contexts, 0, request->n_wanted)));
    download_logits(p, request, 0, rf_rows_of(p->logits, 0, request->n_wanted));
    if (!rf_stage_finish(&p->stage, err))
        return false;

    rf_token previous = request->token;
    for (size_t i = 0; i < (size_t)request->n_wanted; i++) {
        const rf_top_token *candidates = top + i * count_candidates(p->head);
        rf_top_token chosen = candidates[0];
        if (c->selector_rank)
            chosen = select_candidate(p->head, candidates, previous, contexts + i * c->selector_rank);
        if (!deliver_token(request, chosen))
            break;
        previous = chosen.id;
    }
    return true;
}

int rf_short_vocab_size(const rf_model *head)
{
    enum { MOST_IDS = 49152 };
    return RF_MIN(head->config.n_vocab / 2 / RF_PREFIX_ROWS * RF_PREFIX_ROWS, MOST_IDS);
}

bool rf_draft_head_propose(rf_runner *runner, rf_draft_head_kind kind, const rf_draft_request *requests, int n_requests,
                           rf_error *err)
{
    const rf_model *head = rf_runner_model(runner)->draft_heads[kind];
    assert(head && n_requests > 0 && n_requests <= RF_EXACT_ROWS);
    int reach = head->config.head.reach;
    bool uses_short_vocab = true;
    for (const rf_draft_request *request = requests; request < requests + n_requests; request++) {
        assert(request->n_wanted > 0 && request->n_wanted < reach);
        assert(request->token >= 0 && request->token < head->config.n_vocab);
        uses_short_vocab &= request->uses_short_vocab;
        if (!rf_seq_reserve(request->seq, reach, err))
            return false;
    }
    draft_pass p = {
        .head = head, .kv_pool = requests->seq->kv_pool, .be = head->weights.be, .stage = rf_last_stage(head)};
    float *memory = rf_runner_scratch(runner, rf_draft_propose_floats(head), err);
    if (!memory)
        return false;
    lay_out_pass(&p, memory, kind == RF_HEAD_MTP ? n_requests : reach);
    if (uses_short_vocab)
        p.logits.n_cols = rf_short_vocab_size(head);
    if (kind == RF_HEAD_MTP)
        return propose_mtp(&p, requests, n_requests, err);
    for (int i = 0; i < n_requests; i++)
        if (!propose_dflash(&p, &requests[i], err))
            return false;
    return true;
}
