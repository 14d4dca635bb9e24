#include "plan/logs.h"

#include "base/macros.h"
#include "compress/log_summary.h"
#include "plan/client_pins.h"
#include "plan/recall.h"

enum {
    MAX_SCORED_BYTES = 12000, /* of lines that the summary had no room for */
    RECALL_BYTES = 2000,
    N_TRIES = 8,
};

/* If the summary cannot keep all that it wants, it leaves this share of its budget to the scores. */
static const double SCORED_SHARE = 0.2;

/* Appends what the ascending `spans` cover and the ascending `others` do not. */
static bool subtract_spans(rf_spans *out, const rf_spans *spans, const rf_spans *others, rf_error *err)
{
    size_t first = 0;
    for (size_t i = 0; i < spans->n; i++) {
        rf_span rest = spans->items[i];
        while (first < others->n && others->items[first].end <= rest.start)
            first++;
        for (size_t j = first; j < others->n && others->items[j].start < rest.end; j++) {
            rf_span before = {rest.start, others->items[j].start};
            if (before.start < before.end && !rf_array_push(out, before, err))
                return false;
            rest.start = RF_MAX(rest.start, others->items[j].end);
        }
        if (rest.start < rest.end && !rf_array_push(out, rest, err))
            return false;
    }
    return true;
}

typedef struct {
    const rf_pass *pass;
    rf_planning *p;
    rf_log_templates log; /* of the pass's parts, joined */
    rf_passages fixed;    /* the pass's own, the client's pins, and a mark on each message that is a log */
    size_t budget_bytes;
    rf_spans kept;
    bool is_complete;
} summary;

static bool find_fixed(summary *s, rf_error *err)
{
    const rf_passages *parts = &s->pass->parts;
    rf_passages pins = {0};
    rf_spans pinned = {0};
    bool ok = rf_passages_append(&s->fixed, &s->pass->fixed, err) && rf_client_pins_find(&pins, s->p->request, err) &&
              rf_passages_to_spans(&pinned, parts, &pins, err) &&
              rf_passages_from_spans(&s->fixed, parts, &pinned, RF_IN_PLACE, err);
    for (size_t i = 0; ok && i < parts->n; i++) {
        rf_passage part = parts->items[i];
        bool is_large = part.span.end - part.span.start >= s->log.text.n / 10;
        rf_passage mark = {.message = part.message, .host = part.message, .marks_log = true};
        if (is_large)
            ok = rf_array_push(&s->fixed, mark, err);
    }
    free(pins.items);
    free(pinned.items);
    return ok;
}

static bool select_lines(summary *s, size_t budget_bytes, rf_spans *kept, rf_error *err)
{
    return rf_log_select(&s->log, rf_buf_str(&s->p->question->query), budget_bytes, kept, &s->is_complete, err);
}

/* Makes the selection the fixed passages and the kept lines, and renders it. */
static bool adopt_lines(summary *s, const rf_passages *fixed, rf_error *err)
{
    rf_passages *passages = &s->p->selection.passages;
    passages->n = 0;
    return rf_passages_append(passages, fixed, err) &&
           rf_passages_from_spans(passages, &s->pass->parts, &s->kept, RF_IN_PLACE, err) &&
           rf_planning_render(s->p, passages, &s->p->prompt, err);
}

/* The budget is in bytes, so it is lowered for as long as the prompt has too many tokens. */
static bool select_to_fit(summary *s, int max_tokens, rf_error *err)
{
    int n_room = max_tokens - s->pass->n_floor;
    double bytes_per_token = (double)s->log.text.n / RF_MAX(s->pass->n_droppable, 1);
    s->budget_bytes = (size_t)(RF_MAX(n_room, 0) * bytes_per_token);
    for (int try = 0; try < N_TRIES; try++) {
        if (!select_lines(s, s->budget_bytes, &s->kept, err) || !adopt_lines(s, &s->fixed, err))
            return false;
        int n_tokens = rf_prompt_length(&s->p->prompt);
        if (n_tokens <= max_tokens)
            break;
        size_t n_bytes = 0;
        for (size_t i = 0; i < s->kept.n; i++)
            n_bytes += s->kept.items[i].end - s->kept.items[i].start;
        double shrinkage = 0.97 * RF_MAX(n_room, 0) / RF_MAX(n_tokens - s->pass->n_floor, 1);
        s->budget_bytes = (size_t)(shrinkage * (double)(try == 0 ? s->budget_bytes : n_bytes));
    }
    return true;
}

/* Makes `rest` a pass over the lines that just missed the summary, and shrinks the summary to leave room for some. */
static bool begin_scored_pass(rf_pass *rest, summary *s, rf_error *err)
{
    size_t reserved_bytes = RF_MIN((size_t)(SCORED_SHARE * (double)s->budget_bytes), MAX_SCORED_BYTES / 3);
    rf_spans wider = {0}, candidates = {0};
    bool ok = select_lines(s, s->budget_bytes - reserved_bytes + MAX_SCORED_BYTES, &wider, err) &&
              select_lines(s, s->budget_bytes - reserved_bytes, &s->kept, err) &&
              subtract_spans(&candidates, &wider, &s->kept, err) &&
              rf_passages_from_spans(&rest->parts, &s->pass->parts, &candidates, RF_IN_PLACE, err) &&
              adopt_lines(s, &s->fixed, err) && rf_passages_append(&rest->fixed, &s->p->selection.passages, err);
    rest->n_floor = rf_prompt_length(&s->p->prompt);
    rest->n_droppable = (int)((double)s->pass->n_droppable * MAX_SCORED_BYTES / (double)s->log.text.n);
    free(wider.items);
    free(candidates.items);
    return ok;
}

/* If scoring fails or finds nothing, the summary gets its whole budget back. */
static bool add_scored_lines(summary *s, int max_tokens, rf_error *err)
{
    rf_planning *p = s->p;
    rf_pass rest = {0};
    bool ok = begin_scored_pass(&rest, s, err);
    if (ok && rest.parts.n)
        ok = rf_pass_prepare(&rest, p, rest.n_droppable, err) && rf_pass_score(&rest, p, err);
    if (ok && rest.failure.code && p->planner->config.strict)
        ok = rf_fail(err, RF_ERR_DEVICE, "%s; without --fail-closed the log would be summarised without it",
                     rest.failure.message);
    if (ok && !rest.scores && rest.failure.code)
        rf_report_note(&p->report, "%s", rest.failure.message);

    bool has_scores = ok && rest.scores && !rest.scores->flat;
    if (has_scores)
        ok = rf_pass_select(&rest, p, 1, max_tokens, err);
    if (ok && (!has_scores || rf_prompt_length(&p->prompt) > max_tokens))
        ok = select_lines(s, s->budget_bytes, &s->kept, err) && adopt_lines(s, &s->fixed, err);
    rf_pass_free(&rest);
    return ok;
}

static bool summarise(summary *s, int max_tokens, rf_error *err)
{
    rf_planning *p = s->p;
    if (s->pass->share)
        max_tokens = RF_MIN(max_tokens, s->pass->n_floor + (int)(s->pass->share * s->pass->n_droppable));
    if (!find_fixed(s, err) || !select_to_fit(s, max_tokens, err))
        return false;
    bool is_complete = s->is_complete;
    if (!rf_planning_fits(p, &p->prompt)) { /* there is no room even for the note */
        s->kept.n = 0;
        for (size_t i = 0; i < s->fixed.n; i++)
            s->fixed.items[i].marks_log = false;
        if (!adopt_lines(s, &s->fixed, err))
            return false;
    } else if (!is_complete && p->question->found && !add_scored_lines(s, max_tokens, err)) {
        return false;
    }
    rf_report_note(
        &p->report,
        "the log does not fit, so riffle kept %d of its %d tokens: %s rare lines, errors and lines that match "
        "the question, its start and end, and a count of each common kind of line",
        RF_MAX(rf_prompt_length(&p->prompt) - s->pass->n_floor, 0), s->pass->n_droppable,
        is_complete ? "its" : "some of its");
    return true;
}

bool rf_logs_summarise(const rf_pass *pass, rf_planning *p, int max_tokens, bool *is_log, rf_error *err)
{
    summary s = {.pass = pass, .p = p};
    rf_buf text = {0};
    rf_passages_join(&text, p->chat, &pass->parts);
    bool ok = rf_buf_check(&text, err) && rf_log_templates_find(&s.log, rf_buf_str(&text), err);
    *is_log = ok && rf_log_is_repetitive(&s.log);
    if (*is_log)
        ok = summarise(&s, max_tokens, err);
    rf_log_templates_free(&s.log);
    rf_buf_free(&text);
    free(s.fixed.items);
    free(s.kept.items);
    return ok;
}

/* Follow-ups */

static bool is_summarised_log(const rf_selection *selection, int message)
{
    for (size_t i = 0; i < selection->passages.n; i++)
        if (selection->passages.items[i].message == message && selection->passages.items[i].marks_log)
            return true;
    return false;
}

static bool add_keyed_lines(rf_passages *passages, const rf_planning *p, int message, rf_error *err)
{
    rf_log_templates log = {0};
    rf_spans keyed = {0}, served = {0}, missing = {0};
    rf_passage whole = {message, {0, p->chat->messages[message].content.n}, .host = message};
    bool ok = rf_log_templates_find(&log, p->chat->messages[message].content, err) &&
              rf_log_select_keyed(&log, rf_buf_str(&p->question->query), RECALL_BYTES, &keyed, err) &&
              rf_selection_served(&served, &p->selection, &(rf_passages){0}, &(rf_passages){&whole, 1, 1}, err) &&
              subtract_spans(&missing, &keyed, &served, err);
    for (size_t i = 0; ok && i < missing.n; i++) {
        rf_passage excerpt = {.message = message, .span = missing.items[i], .host = rf_chat_newest_user(p->chat)};
        ok = rf_array_push(passages, excerpt, err);
    }
    rf_log_templates_free(&log);
    free(keyed.items);
    free(served.items);
    free(missing.items);
    return ok;
}

bool rf_logs_recall(rf_passages *messages, rf_planning *p, bool *fits, rf_error *err)
{
    rf_passages passages = {0};
    bool ok = rf_passages_append(&passages, &p->selection.passages, err);
    size_t n_others = 0;
    for (size_t i = 0; ok && i < messages->n; i++) {
        if (is_summarised_log(&p->selection, messages->items[i].message))
            ok = add_keyed_lines(&passages, p, messages->items[i].message, err);
        else
            messages->items[n_others++] = messages->items[i];
    }
    messages->n = n_others;

    *fits = true;
    if (ok && passages.n > p->selection.passages.n)
        ok = rf_recall_adopt(p, &passages, fits, err);
    free(passages.items);
    return ok;
}
