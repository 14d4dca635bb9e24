#include "compress/signals/attention.h"

#include <assert.h>
#include <math.h>

#include "base/macros.h"

typedef struct {
    int start, end; /* in the text's tokens */
    XXH128_hash_t key;
    rf_seq *seq; /* while its group runs */
    bool fresh;  /* not from the cache */
    float priority;
} window;

struct rf_probe_pass {
    rf_scoring_model *drafter;
    rf_probe_job *job;
    RF_ARRAY(window) windows;
    rf_tokens question;   /* with the header */
    rf_tokens rows;       /* the tokens of a group's fresh windows, framed */
    rf_batch_item *items; /* [group_windows] */
    float *attention;     /* [group_windows, heads, the longest chat] */
    size_t attention_stride;
    bool at_once; /* a group is read and asked in one step: it fits, and no state is to be kept in between */
    int unit;     /* the one that the next window starts in */

    uint64_t text_id; /* in the window cache; 0 before the first step */
    size_t n_done;    /* windows; the current group follows them */
    int n_group;      /* windows in the current group; 0 between groups */
    int n_read_steps; /* done so far for the current group */
};

static bool put_tokens(rf_tokens *to, const rf_token *tokens, size_t n_tokens, rf_error *err)
{
    if (!rf_array_reserve(to, n_tokens, err))
        return false;
    for (size_t i = 0; i < n_tokens; i++)
        to->items[to->n++] = tokens[i];
    return true;
}

/* A question that is too long keeps its two ends. */
static bool make_question(rf_probe_pass *p, rf_error *err)
{
    const rf_window_frame *f = &p->drafter->frame;
    rf_buf text = {0};
    rf_buf_putc(&text, ' ');
    rf_buf_put(&text, p->job->question);
    bool ok = rf_buf_check(&text, err) &&
              rf_tokenize(p->drafter->model->tokenizer, rf_buf_str(&text), RF_PLAIN, &p->question, err);
    rf_buf_free(&text);
    if (ok && (int)p->question.n > f->max_question) {
        int n_head = f->max_question / 2, n_tail = f->max_question - n_head;
        memmove(p->question.items + n_head, p->question.items + p->question.n - n_tail, n_tail * sizeof(rf_token));
        p->question.n = f->max_question;
    }
    return ok && put_tokens(&p->question, f->header.items, f->header.n, err) &&
           (p->question.n || rf_fail(err, RF_ERR_UNSUPPORTED, "its vocabulary has no tokens for the question"));
}

static bool cut_windows(rf_probe_pass *p, rf_error *err)
{
    const rf_tokenized_text *tokenized = p->job->tokenized;
    for (int start = 0; start < (int)tokenized->tokens.n;) {
        window w = {start, .end = rf_window_end(tokenized, start, p->drafter->frame.max_window)};
        w.key = XXH3_128bits(tokenized->tokens.items + start, (w.end - start) * sizeof(rf_token));
        w.key.low64 = rf_tenant_hash(p->job->tenant, w.key.low64);
        if (!rf_array_push(&p->windows, w, err))
            return false;
        start = w.end;
    }
    return true;
}

static int by_priority_descending(const void *left, const void *right)
{
    const window *a = left, *b = right;
    return a->priority != b->priority ? (a->priority < b->priority) - (a->priority > b->priority) : a->start - b->start;
}

static int by_position(const void *left, const void *right)
{
    return ((const window *)left)->start - ((const window *)right)->start;
}

/* Leaves only the windows that the job's priorities choose. A window has the priority of its best unit. */
static void shortlist_windows(rf_probe_pass *p)
{
    const rf_tokenized_text *tokenized = p->job->tokenized;
    int unit = 0;
    for (window *w = p->windows.items; w < RF_END(&p->windows); w++) {
        while (tokenized->unit_ends[unit] <= w->start)
            unit++;
        w->priority = p->job->priorities[unit];
        while (tokenized->unit_ends[unit] < w->end)
            w->priority = fmaxf(w->priority, p->job->priorities[++unit]);
    }
    qsort(p->windows.items, p->windows.n, sizeof(window), by_priority_descending);
    size_t n_chosen = 0;
    for (int n_tokens = 0; n_chosen < p->windows.n && n_tokens < p->job->max_tokens; n_chosen++)
        n_tokens += p->windows.items[n_chosen].end - p->windows.items[n_chosen].start;
    p->windows.n = n_chosen;
    qsort(p->windows.items, p->windows.n, sizeof(window), by_position);
}

static int framed_length(const rf_window_frame *f, const window *w)
{
    return (int)(f->opening.n + f->label.n) + w->end - w->start;
}

/* Marks the cached windows as this text's, so that its fresh windows do not evict them. */
static void begin_text(rf_probe_pass *p)
{
    rf_scoring_model *drafter = p->drafter;
    p->at_once = drafter->group_rows == drafter->step_rows && !drafter->n_cache_windows;
    drafter->cache.text = p->text_id = ++drafter->n_texts;
    for (size_t i = 0; i < p->windows.n; i++)
        rf_window_cache_find(&drafter->cache, p->windows.items[i].key);
}

static void free_group(rf_probe_pass *p)
{
    for (int i = 0; i < p->n_group; i++)
        rf_seq_free(p->windows.items[p->n_done + i].seq);
    p->n_group = p->n_read_steps = 0;
    if (p->drafter->reader == p)
        p->drafter->reader = NULL;
}

/* Gives a sequence to each of the next windows that fits a group. Another pass's unfinished group is preempted: that
 * pass reads it again later. */
static bool begin_group(rf_probe_pass *p, rf_error *err)
{
    rf_scoring_model *drafter = p->drafter;
    const rf_window_frame *f = &drafter->frame;
    if (drafter->reader)
        free_group(drafter->reader);
    drafter->reader = p;
    p->rows.n = 0;
    window *end = RF_END(&p->windows);
    for (window *w = p->windows.items + p->n_done; w < end && p->n_group < drafter->group_windows; w++) {
        const rf_seq *cached = rf_window_cache_find(&drafter->cache, w->key);
        size_t n_asked = p->at_once ? p->question.n : 0;
        w->fresh = !cached;
        if (w->fresh && (int)(p->rows.n + n_asked) + framed_length(f, w) > drafter->group_rows)
            break;
        w->seq = cached ? rf_seq_fork(cached, cached->n_tokens, err) : rf_seq_new(drafter->kv_pool, err);
        if (!w->seq)
            return false;
        p->n_group++;
        if (w->fresh && (!put_tokens(&p->rows, f->opening.items, f->opening.n, err) ||
                         !put_tokens(&p->rows, p->job->tokenized->tokens.items + w->start, w->end - w->start, err) ||
                         !put_tokens(&p->rows, f->label.items, f->label.n, err) ||
                         !put_tokens(&p->rows, p->question.items, n_asked, err)))
            return false;
    }
    return true;
}

/* The group's fresh windows are read in so many steps of equal size, which may cut through a window. */
static int count_read_steps(const rf_probe_pass *p)
{
    return p->at_once ? 0 : RF_CEIL_DIV((int)p->rows.n, p->drafter->step_rows);
}

static bool read_step(rf_probe_pass *p, window *group, rf_error *err)
{
    int64_t n_rows = (int64_t)p->rows.n;
    int n_steps = count_read_steps(p), n_items = 0;
    assert(n_steps > 0);
    int row = (int)(n_rows * p->n_read_steps / n_steps), end_row = (int)(n_rows * (p->n_read_steps + 1) / n_steps);
    for (window *w = group; row < end_row; w++) {
        int n_tokens = RF_MIN(framed_length(&p->drafter->frame, w) - w->seq->n_tokens, end_row - row);
        if (n_tokens)
            p->items[n_items++] = (rf_batch_item){w->seq, p->rows.items + row, .n_tokens = n_tokens};
        row += n_tokens;
    }
    p->n_read_steps++;
    return rf_forward(p->drafter->runner, p->items, n_items, NULL, err);
}

/* A text that is too long for the window cache leaves a quarter of it to other conversations. */
static bool may_cache(const rf_probe_pass *p, const window *w)
{
    size_t capacity = p->drafter->n_cache_windows;
    return p->windows.n <= capacity || (size_t)(w - p->windows.items) < capacity - capacity / 4;
}

static void add_to_units(rf_probe_pass *p, const window *w, const float *attention)
{
    const rf_tokenized_text *tokenized = p->job->tokenized;
    size_t n_units = tokenized->segments->units.n;
    for (int start = w->start, end; start < w->end; start = end) {
        while (tokenized->unit_ends[p->unit] <= start)
            p->unit++;
        end = RF_MIN(tokenized->unit_ends[p->unit], w->end);
        if (p->job->n_read)
            p->job->n_read[p->unit] += end - start;
        for (int head = 0; head < p->job->probe.n_heads; head++) {
            const float *tokens = attention + (size_t)head * w->seq->n_tokens + p->drafter->frame.opening.n;
            float sum = 0;
            for (int t = start; t < end; t++)
                sum += tokens[t - w->start];
            p->job->shares[head * n_units + p->unit] += sum;
        }
    }
}

static bool ask_windows(rf_probe_pass *p, window *group, int n_windows, rf_error *err)
{
    int n_asked = (int)p->question.n, per_step = p->drafter->step_rows / n_asked;
    const rf_token *tokens = p->at_once ? p->rows.items : p->question.items;
    for (int i = 0; i < n_windows; i++) {
        int *count = group[i].fresh ? &p->job->n_fresh : &p->job->n_cached;
        *count += group[i].end - group[i].start;
        if (group[i].fresh && !p->at_once && may_cache(p, &group[i]))
            rf_window_cache_put(&p->drafter->cache, group[i].key, group[i].seq);
        int n_tokens = n_asked + (p->at_once ? framed_length(&p->drafter->frame, &group[i]) : 0);
        p->items[i] = (rf_batch_item){group[i].seq, tokens, n_tokens, .n_probe = n_asked,
                                      .mass = p->attention + i * p->attention_stride};
        tokens += p->at_once ? n_tokens : 0;
    }
    for (int i = 0; i < n_windows; i += per_step)
        if (!rf_forward(p->drafter->runner, p->items + i, RF_MIN(per_step, n_windows - i), &p->job->probe, err))
            return false;
    for (int i = 0; i < n_windows; i++)
        add_to_units(p, &group[i], p->items[i].mass);
    return true;
}

static bool normalise(float *shares, int n_heads, size_t n_units, rf_error *err)
{
    for (float *row = shares; row < shares + n_heads * n_units; row += n_units) {
        double total = 0;
        for (size_t i = 0; i < n_units; i++)
            total += row[i];
        if (!isfinite(total))
            return rf_fail(err, RF_ERR_DEVICE, "its attention is not finite; test the drafter with `riffle check`");
        for (size_t i = 0; i < n_units; i++)
            row[i] = (float)(total > 0 ? row[i] / total : 1.0 / (double)n_units);
    }
    return true;
}

rf_probe_pass *rf_probe_pass_new(rf_scoring_model *drafter, rf_probe_job *job, rf_error *err)
{
    size_t n_units = job->tokenized->segments->units.n, n_heads = job->probe.n_heads;
    rf_probe_pass *p = rf_alloc(1, sizeof *p, err);
    if (!p)
        return NULL;
    *p = (rf_probe_pass){drafter, job,
                         .attention_stride = n_heads * (rf_frame_longest_window(&drafter->frame) +
                                                        rf_frame_longest_question(&drafter->frame))};
    memset(job->shares, 0, n_heads * n_units * sizeof *job->shares);
    job->n_fresh = job->n_cached = 0;
    p->items = rf_alloc(drafter->group_windows, sizeof *p->items, err);
    p->attention = rf_alloc(drafter->group_windows * p->attention_stride, sizeof *p->attention, err);
    if (!p->items || !p->attention || !make_question(p, err) || !cut_windows(p, err)) {
        rf_probe_pass_free(p);
        return NULL;
    }
    if (job->priorities && p->windows.n)
        shortlist_windows(p);
    return p;
}

void rf_probe_pass_free(rf_probe_pass *p)
{
    if (!p)
        return;
    free(p->windows.items);
    free(p->question.items);
    free(p->rows.items);
    free(p->items);
    free(p->attention);
    free(p);
}

/* One step reads part of a group. The step that completes the group also asks it the question. */
bool rf_probe_pass_step(rf_probe_pass *p, double *share_done, rf_error *err)
{
    if (!p->windows.n) {
        *share_done = 1;
        return true;
    }
    if (!p->text_id)
        begin_text(p);
    p->drafter->cache.text = p->text_id;
    if (!p->n_group && !begin_group(p, err))
        return false;

    window *group = p->windows.items + p->n_done;
    if (p->n_read_steps < count_read_steps(p)) {
        if (!read_step(p, group, err))
            return false;
        if (p->n_read_steps < count_read_steps(p)) {
            double n_read = (double)p->n_done + (double)p->n_group * p->n_read_steps / count_read_steps(p);
            *share_done = fmax(*share_done, n_read / (double)p->windows.n); /* a preempted group is read again */
            return true;
        }
    }
    int n_windows = p->n_group;
    if (!ask_windows(p, group, n_windows, err))
        return false;
    free_group(p);
    p->n_done += n_windows;
    *share_done = (double)p->n_done / (double)p->windows.n;
    return true;
}

bool rf_probe_pass_is_mid_group(const rf_probe_pass *p)
{
    return p->n_group > 0;
}

void rf_probe_pass_stop(rf_probe_pass *p)
{
    free_group(p);
}

bool rf_probe_pass_finish(rf_probe_pass *p, rf_error *err)
{
    return normalise(p->job->shares, p->job->probe.n_heads, p->job->tokenized->segments->units.n, err);
}

bool rf_scoring_model_probe(rf_scoring_model *drafter, rf_probe_job *job, rf_error *err)
{
    rf_probe_pass *p = rf_probe_pass_new(drafter, job, err);
    if (!p)
        return false;
    bool ok = true;
    for (double share_done = 0; ok && share_done < 1;)
        ok = rf_probe_pass_step(p, &share_done, err);
    rf_probe_pass_stop(p);
    ok = ok && rf_probe_pass_finish(p, err);
    rf_probe_pass_free(p);
    return ok;
}
