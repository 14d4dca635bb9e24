#include "plan/question/question.h"

#include "base/regex.h"
#include "base/utf8.h"
#include "compress/segment/clean.h"
#include "compress/segment/lines.h"
#include "plan/question/pins.h"

enum {
    ELLIPTICAL_BYTES = 40, /* a follow-up this short may leave out its subject */
    BORROWED_BYTES = 180,  /* of each message that a follow-up refers to */
    FOREIGN_REQUEST_BYTES = 200,
};

static void add_line(rf_buf *query, rf_str text)
{
    text = rf_str_trim(text);
    if (query->n && text.n)
        rf_buf_putc(query, '\n');
    rf_buf_put(query, text);
}

/* Adds the candidates to the query. The strongest one decides the task, unless they are `only_for_query`. */
static bool take_best(rf_question *q, const rf_chat *chat, const rf_candidates *best, bool only_for_query,
                      rf_error *err)
{
    double strongest = 0;
    for (const rf_candidate *c = best->items; c < RF_END(best); c++) {
        rf_str request = rf_str_trim(rf_passage_text(chat, c->passage));
        if (rf_str_find(rf_buf_str(&q->query), request, 0) == RF_NOT_FOUND)
            add_line(&q->query, request);
        q->found |= !c->is_like_many && !c->is_weak;
        double strength = c->intent.strength + (c->intent.whole && c->edge_score > 0 ? 1.25 : 0);
        if (!only_for_query && !c->is_weak && strength > strongest) {
            strongest = strength;
            q->whole = c->intent.whole;
        }
        if (!rf_array_push(&q->requests, c->passage, err) || !rf_pin_request(&q->pins, chat, c, err))
            return false;
    }
    return true;
}

static rf_str head_of(rf_str text, size_t max_bytes)
{
    return rf_str_slice(text, 0, rf_utf8_floor(text, RF_MIN(text.n, max_bytes)));
}

static bool follows_reply(const rf_chat *chat, int message)
{
    return message >= 2 && chat->messages[message - 1].role == RF_ASSISTANT;
}

/* The rules know "and the second one?" only in English. In any language it is short, and alone it finds little. */
static bool make_query_with_previous_turn(rf_question *q, const rf_chat *chat, int newest, rf_error *err)
{
    rf_candidates asked;
    if (!rf_candidates_before(&asked, chat, newest, true, err))
        return false;
    if (asked.n)
        add_line(&q->with_previous_turn, head_of(rf_passage_text(chat, asked.items[0].passage), BORROWED_BYTES));
    add_line(&q->with_previous_turn, head_of(chat->messages[newest - 1].content, BORROWED_BYTES));
    add_line(&q->with_previous_turn, chat->messages[newest].content);
    return rf_buf_check(&q->with_previous_turn, err);
}

/* Starts the query with the request that the newest turn refers to, and with the reply to that. */
static bool borrow_earlier_request(rf_question *q, const rf_chat *chat, int newest, bool follow_up, rf_error *err)
{
    rf_candidates best;
    if (!rf_candidates_before(&best, chat, newest, follow_up, err) ||
        !take_best(q, chat, &best, q->found || follow_up, err))
        return false;
    if (q->found && follows_reply(chat, newest)) {
        add_line(&q->query, head_of(chat->messages[newest - 1].content, BORROWED_BYTES));
        q->n_borrowed_bytes = q->query.n;
    }
    return true;
}

static bool is_self_contained(const rf_chat *chat, int newest)
{
    static rf_builtin_regex refers_back = {
        .source = "\\b(?:conversation|chat|discuss\\w*|so far|above|earlier|previous\\w*|we|our|all|every\\w*|"
                  "said|told|asked|mention\\w*|summar\\w*|recap|tl;?dr|how (?:many|often))\\b"};
    for (int i = 0; i < newest; i++)
        if (chat->messages[i].role == RF_USER && chat->messages[i].content.n > RF_QUESTION_BYTES)
            return false;
    return newest >= RF_LONG_CHAT_MESSAGES && !rf_builtin_regex_in(&refers_back, chat->messages[newest].content);
}

/* For a text that is a request by its place. Without a question mark or a number, one in another language is likelier
 * a command than a look-up. English keywords are told from it by their letters. */
static rf_intent read_request(rf_str text, bool follow_up)
{
    static rf_builtin_regex beyond_ascii = {.source = "^(?!.*[\\d?？؟]).*[^\\P{L}\\x00-\\x7F]"};
    rf_intent intent = rf_intent_read(text, follow_up);
    text = rf_str_trim(text);
    bool is_unread = intent.strength < RF_PLAIN_STRENGTH && rf_intent_may_be_foreign(text);
    if (!intent.whole && is_unread && rf_builtin_regex_in(&beyond_ascii, text))
        intent.whole = RF_WHOLE_UNKNOWN;
    return intent;
}

static bool read_short_turn(rf_question *q, const rf_chat *chat, int newest, bool follow_up, rf_error *err)
{
    rf_str text = chat->messages[newest].content;
    rf_intent intent = read_request(text, follow_up);
    q->whole = intent.whole;
    q->found = intent.specific || intent.whole;
    q->self_contained = intent.whole && intent.whole != RF_WHOLE_SUMMARY && is_self_contained(chat, newest);
    bool ok = true;
    if (intent.needs_previous && !intent.whole)
        ok = borrow_earlier_request(q, chat, newest, follow_up, err);
    else if (text.n <= ELLIPTICAL_BYTES && follows_reply(chat, newest))
        ok = make_query_with_previous_turn(q, chat, newest, err);
    add_line(&q->query, text);
    return ok && rf_passages_add(&q->pins, newest, 0, text.n, err);
}

/* Whether a candidate is the request beyond doubt, and not just a sentence of the paste that reads like one. */
static bool has_sure_request(const rf_candidates *best, int newest)
{
    for (const rf_candidate *c = best->items; c < RF_END(best); c++) {
        bool is_plain = c->intent.strength >= RF_PLAIN_STRENGTH && !c->is_like_many;
        if (c->passage.message != newest || c->touches_edge || (is_plain && c->edge_score > 0))
            return true;
    }
    return false;
}

/* A short last paragraph, or a first line that introduces the paste, that may be a request in another language. */
static rf_span find_foreign_request(rf_str text)
{
    rf_span last = rf_layout_row_beside(text, (rf_span){text.n, text.n}, -1);
    rf_span first = rf_layout_row_beside(text, (rf_span){0}, 1);
    rf_str closing = rf_str_slice(text, last.start, last.end);
    rf_str opening = rf_str_trim(rf_str_slice(text, first.start, first.end));
    bool introduces = rf_str_ends(opening, ":") || rf_str_ends(opening, "：") ||
                      (rf_line_ends_sentence(opening) && rf_layout_stands_alone(text, first));
    if (introduces && opening.n <= FOREIGN_REQUEST_BYTES && rf_intent_may_be_foreign(opening))
        return first;
    if (closing.n <= FOREIGN_REQUEST_BYTES && rf_layout_stands_alone(text, last) && rf_intent_may_be_foreign(closing))
        return last;
    return (rf_span){0};
}

/* Nothing tells what such a request needs, so it gets the whole text. */
static bool take_foreign_request(rf_question *q, rf_str text, int newest, rf_error *err)
{
    rf_span request = find_foreign_request(text);
    if (!request.end)
        return true;
    add_line(&q->query, rf_str_slice(text, request.start, request.end));
    q->found = true;
    q->whole = RF_WHOLE_UNKNOWN;
    return rf_passages_add(&q->requests, newest, request.start, request.end, err);
}

static bool read_long_turn(rf_question *q, const rf_chat *chat, int newest, rf_error *err)
{
    rf_str text = chat->messages[newest].content;
    rf_candidates best;
    if (!rf_candidates_in(&best, chat, newest, err) || !take_best(q, chat, &best, false, err))
        return false;
    if (!has_sure_request(&best, newest) && !take_foreign_request(q, text, newest, err))
        return false;
    if (!q->query.n) {
        size_t head_end = RF_MIN(rf_layout_next_line(text, 0).end, RF_EDGE_BYTES);
        add_line(&q->query, rf_str_slice(text, 0, rf_utf8_floor(text, head_end)));
        add_line(&q->query, rf_str_from(text, rf_utf8_floor(text, text.n - RF_EDGE_BYTES)));
    }
    return rf_pin_edges(&q->pins, text, newest, err) && rf_pin_frame(&q->pins, text, newest, err);
}

static bool fills_its_lines(rf_str text, size_t start, size_t end)
{
    return (start == 0 || text.p[start - 1] == '\n') && !rf_str_trim(rf_line_at(text, end)).n;
}

/* The client's query replaces the detected one. It is pinned where the newest turn contains it as a request;
 * a keyword inside the paste is evidence, which the scorer must see. */
static bool take_named(rf_question *q, const rf_chat *chat, int newest, rf_str named, bool follow_up, rf_error *err)
{
    rf_str text = chat->messages[newest].content;
    size_t last = RF_NOT_FOUND;
    for (size_t at = 0; (at = rf_str_find(text, named, at)) != RF_NOT_FOUND; at += named.n)
        last = at;
    add_line(&q->query, named);
    q->found = true;
    rf_intent intent = named.n <= RF_QUESTION_BYTES ? rf_intent_read(named, follow_up) : (rf_intent){0};
    q->whole = intent.whole;
    if (last != RF_NOT_FOUND && (intent.strength >= RF_PLAIN_STRENGTH || fills_its_lines(text, last, last + named.n)))
        return rf_passages_add(&q->pins, newest, last, last + named.n, err) &&
               rf_passages_add(&q->requests, newest, last, last + named.n, err) &&
               rf_pin_edges(&q->pins, text, newest, err);

    rf_question *unnamed = rf_question_find(chat, (rf_str){0}, err);
    bool ok = unnamed && rf_passages_append(&q->pins, &unnamed->pins, err) &&
              rf_passages_append(&q->requests, &unnamed->requests, err);
    rf_question_free(unnamed);
    return ok;
}

/* A tool's result answers its call, whose arguments say what was sought. */
static void add_calls(rf_question *q, const rf_chat *chat, int newest)
{
    for (int i = chat->n_messages - 1; i > newest; i--) {
        const rf_message *m = &chat->messages[i];
        for (int c = 0; c < m->n_calls; c++)
            if (m->calls[c].arguments.n <= RF_EDGE_BYTES)
                add_line(&q->query, m->calls[c].arguments);
        if (m->n_calls)
            return;
    }
}

int rf_chat_newest_user(const rf_chat *chat)
{
    int newest = chat->n_messages - 1;
    while (newest >= 0 && chat->messages[newest].role != RF_USER)
        newest--;
    return newest;
}

static bool read_chat(rf_question *q, const rf_chat *chat, rf_str named, rf_error *err)
{
    int newest = RF_MAX(rf_chat_newest_user(chat), 0); /* with no user, the first message sets the task */
    size_t length = chat->messages[newest].content.n, longest_earlier = 0;
    bool follow_up = false;
    for (int i = 0; i < newest; i++) {
        follow_up |= chat->messages[i].role == RF_ASSISTANT && longest_earlier > RF_QUESTION_BYTES;
        longest_earlier = RF_MAX(longest_earlier, chat->messages[i].content.n);
    }
    bool is_short = length <= RF_SHORT_TURN_BYTES || (length <= RF_QUESTION_BYTES && longest_earlier > 2 * length);
    bool ok;
    if (named.n)
        ok = take_named(q, chat, newest, named, follow_up && is_short, err);
    else if (is_short)
        ok = read_short_turn(q, chat, newest, follow_up, err);
    else
        ok = read_long_turn(q, chat, newest, err);
    add_calls(q, chat, newest);
    return ok && rf_buf_check(&q->query, err);
}

/* Turns passages of the clean messages into normalised ones of the messages as they were sent. */
static void map_to_source(rf_passages *passages, const rf_clean *cleans)
{
    for (size_t i = 0; i < passages->n; i++)
        passages->items[i].span = rf_clean_source_span(&cleans[passages->items[i].message], passages->items[i].span);
    rf_passages_normalise(passages);
}

/* The rules read a copy, in which line ends and invisible characters make no difference. */
static bool read_clean_copy(rf_question *q, const rf_chat *chat, rf_str named, rf_error *err)
{
    rf_clean query = {0}, *cleans = rf_alloc(chat->n_messages, sizeof *cleans, err);
    rf_message *messages = rf_alloc(chat->n_messages, sizeof *messages, err);
    bool ok = cleans && messages && rf_clean_characters(&query, named, err);
    for (int i = 0; ok && i < chat->n_messages; i++) {
        ok = rf_clean_characters(&cleans[i], chat->messages[i].content, err);
        messages[i] = chat->messages[i];
        messages[i].content = rf_buf_str(&cleans[i].text);
    }
    ok = ok &&
         read_chat(q, &(rf_chat){messages, .n_messages = chat->n_messages}, rf_str_trim(rf_buf_str(&query.text)), err);
    if (ok) {
        map_to_source(&q->pins, cleans);
        map_to_source(&q->requests, cleans);
    }
    for (int i = 0; cleans && i < chat->n_messages; i++)
        rf_clean_free(&cleans[i]);
    rf_clean_free(&query);
    free(cleans);
    free(messages);
    return ok;
}

rf_question *rf_question_find(const rf_chat *chat, rf_str named, rf_error *err)
{
    rf_question *q = rf_alloc(1, sizeof *q, err);
    if (!q || !chat->n_messages || read_clean_copy(q, chat, named, err))
        return q;
    rf_question_free(q);
    return NULL;
}

void rf_question_free(rf_question *question)
{
    if (!question)
        return;
    rf_buf_free(&question->query);
    rf_buf_free(&question->with_previous_turn);
    free(question->pins.items);
    free(question->requests.items);
    free(question);
}

void rf_question_judge(rf_scores *scores, rf_str question)
{
    if (scores->verdict == RF_VERDICT_FOCUSED && question.n <= RF_QUESTION_BYTES && read_request(question, false).whole)
        scores->verdict = RF_VERDICT_WHOLE;
}
