/* question.c: each line of a message, or each sentence of a long line, is a candidate. It scores by its wording and
 * by where it stands, and the best few make the query: a wrong extra costs little beside a missed right one. */
#include "engine/plan/question.h"

#include <stdio.h>

#include "base/macros.h"
#include "base/pattern.h"
#include "base/utf8.h"
#include "compress/lines.h"
#include "engine/plan/wording.h"

enum {
    MAX_CANDIDATES = 2, /* from the edges, and as many from the middle */
    LONG_LINE_BYTES = 250,
    EDGE_BYTES = 300,      /* so near an end, a line is at the edge */
    MANY_REQUESTS = 4,     /* so many spread through a paste are its subject matter */
    N_FORMS = 251,         /* that are told apart */
    EARLIER_TURNS = 3,     /* how many are searched */
    NEARBY_BYTES = 200,    /* so much on either side of a request stays with it, */
    PARAGRAPH_BYTES = 600, /* and so much of its own paragraph */
    WRAP_COLUMNS = 120,    /* hard-wrapped lines are no longer */
};

static const double least_strength = 2, plain_strength = 4, sure_strength = 4.75;
static const double strength_weight = 1.5, least_score = 5, sure_score = 7, margin = 1.25, commonplace_cost = 2.5;

typedef struct {
    rf_passage passage;
    rf_span line;
    rf_wording wording;
    double score;
    int form;         /* a hash of how its line opens and is set: as a heading, after "Q:", as a paragraph */
    double place;     /* what its nearness to an edge of the message adds to the score */
    bool frames;      /* nothing of substance lies between it and that edge */
    bool faint;       /* too little speaks for it to go by: a line of code with a question mark, a heading */
    bool commonplace; /* its message is full of requests of its form, as a page of FAQs is */
} candidate;

typedef struct {
    candidate best[MAX_CANDIDATES]; /* in falling order of score */
    int n;
} ranking;

typedef struct {
    const rf_chat *chat;
    bool follow_up;
    bool first_paste;             /* no earlier message is long, so an earlier request still waits for its text */
    int n_inside;                 /* plainly worded candidates far from the edges */
    ranking edges, middle;        /* apart, so that a page of FAQs cannot crowd out a modest request beside it */
    RF_ARRAY(candidate) unranked; /* of the message that is being searched */
    bool failed;                  /* out of memory, with `err` set */
    rf_error *err;
} search;

/* The line that starts at or after `from`, without its line break. Lines that were wrapped in mid-sentence are one. */
static rf_span next_line(rf_str text, size_t from)
{
    for (size_t at = from; at < text.n && rf_is_space(text.p[at]); at++)
        if (text.p[at] == '\n' || at + 1 == text.n)
            from = at + 1;
    for (size_t start = from;;) {
        size_t end = RF_MIN(rf_str_find(text, RF_STR("\n"), start), text.n);
        rf_str row = rf_str_trim(rf_str_slice(text, start, end));
        bool wrapped = row.n > WRAP_COLUMNS / 3 && row.n <= WRAP_COLUMNS && !strchr(".?!:", row.p[row.n - 1]) &&
                       end + 1 < text.n && rf_is_lower(text.p[end + 1]);
        if (!wrapped)
            return (rf_span){from, end};
        start = end + 1;
    }
}

/* Whether a blank line, or the text's end, comes next from `at` in `direction`. */
static bool is_set_off(rf_str text, size_t at, int direction)
{
    int n_breaks = 0;
    for (; at < text.n && rf_is_space(text.p[at]) && n_breaks < 2; at += direction)
        n_breaks += text.p[at] == '\n';
    return n_breaks == 2 || at >= text.n;
}

static bool stands_alone(rf_str text, rf_span line)
{
    return is_set_off(text, line.start - 1, -1) && is_set_off(text, line.end, 1);
}

static void offer(ranking *r, candidate c)
{
    int at = RF_MIN(r->n, MAX_CANDIDATES - 1);
    if (r->n == MAX_CANDIDATES && c.score <= r->best[at].score)
        return;
    for (; at > 0 && c.score > r->best[at - 1].score; at--)
        r->best[at] = r->best[at - 1];
    r->best[at] = c;
    r->n = RF_MIN(r->n + 1, MAX_CANDIDATES);
}

static double top_score(const ranking *r)
{
    return r->n ? r->best[0].score : 0;
}

/* What it is worth that only [start, end) lies between a candidate and an end of its message. */
static double nearness(rf_str text, size_t start, size_t end)
{
    if (end <= start)
        return 3;
    if (end - start > EDGE_BYTES)
        return 0;
    return rf_wording_read(rf_str_slice(text, start, end), false).specific ? 1 : 2.5; /* "Answer briefly." */
}

/* The marks and the label that open a line. Empty for a plain one. */
static rf_str opening(rf_str line)
{
    static rf_pattern marks = {.source = "^\\s*+[\\d#*>.)|_-]*+ ?(?:[^\\s:]{1,20}:)?"};
    size_t end = rf_pattern_end(&marks, line);
    return rf_str_trim(rf_str_slice(line, 0, end == RF_NOT_FOUND ? 0 : end));
}

static int form_of(rf_str marks, unsigned shape)
{
    unsigned hash = shape;
    for (size_t i = 0; i < marks.n; i++)
        if (!rf_is_digit(marks.p[i]))
            hash = hash * 31 + (unsigned char)marks.p[i];
    return (int)(hash % N_FORMS);
}

/* `body` is the message without the space around it. */
static void consider(search *s, int message, rf_span body, rf_span line, rf_span span, double bonus)
{
    const rf_message *m = &s->chat->messages[message];
    if (span.end - span.start > RF_QUESTION_BYTES) /* an endless sentence: only its end can be a request */
        span.start = rf_utf8_floor(m->content, span.end - EDGE_BYTES);
    rf_wording wording = rf_wording_read(rf_str_slice(m->content, span.start, span.end), s->follow_up);
    if (wording.strength < least_strength || !(wording.specific || wording.whole))
        return;

    double to_end = nearness(m->content, span.end, body.end), to_start = nearness(m->content, body.start, span.start);
    bool in_outer_line =
        line.end - line.start <= RF_QUESTION_BYTES && (line.start <= body.start || line.end >= body.end);
    double place = RF_MAX(RF_MAX(to_end, 0.7 * to_start), 0.7 * in_outer_line);
    bool embedded = span.start > line.start || span.end < line.end;
    double setting = embedded ? -1.5 : stands_alone(m->content, line) ? 1.5 : 0;
    double score = strength_weight * wording.strength + place + setting + bonus;
    if (embedded && wording.leans) /* "... Is it covered?" */
        span.start = RF_MAX(line.start, rf_utf8_floor(m->content, span.start - RF_MIN(span.start, LONG_LINE_BYTES)));
    s->n_inside += place == 0 && wording.strength >= plain_strength;
    rf_str marks = embedded ? (rf_str){0} : opening(rf_str_slice(m->content, line.start, line.end));
    rf_str words = rf_str_trim(rf_str_slice(m->content, span.start, span.end));
    bool only_asks = wording.strength > sure_strength && rf_sentence_end(words, 0) == words.n &&
                     (rf_str_ends(words, "?") || rf_str_ends(words, "？"));
    bool is_title = rf_str_starts(marks, "#") && wording.strength < plain_strength;
    candidate c = {
        .passage = {message, span, message},
        .line = line,
        .wording = wording,
        .score = score,
        .form = form_of(marks, embedded ? 0 : 1 + (setting > 0) + 2 * only_asks),
        .place = place,
        .frames = to_end > 1 || (to_start > 1 && !marks.n),
        .faint = place == 0 && (is_title || score - bonus < least_score),
    };
    s->failed = s->failed || !rf_array_push(&s->unranked, c, s->err);
}

/* A request that looks like many others all through its message is likelier to be part of the paste. */
static void rank_candidates(search *s)
{
    struct {
        int n;
        rf_span extent;
    } forms[N_FORMS] = {0};
    for (size_t i = 0; i < s->unranked.n; i++) {
        const candidate *c = &s->unranked.items[i];
        if (c->wording.strength < plain_strength)
            continue;
        if (!forms[c->form].n++)
            forms[c->form].extent.start = c->line.start;
        forms[c->form].extent.end = c->line.start;
    }
    for (size_t i = 0; i < s->unranked.n; i++) {
        candidate c = s->unranked.items[i];
        c.commonplace = !c.frames && forms[c.form].n > MANY_REQUESTS &&
                        forms[c.form].extent.end - forms[c.form].extent.start > RF_QUESTION_BYTES;
        if (c.commonplace)
            c.score = RF_MIN(c.score - c.place - commonplace_cost, sure_score - 0.5);
        offer(c.place > 0 ? &s->edges : &s->middle, c);
    }
    s->unranked.n = 0;
}

static rf_span body_of(rf_str text)
{
    rf_str body = rf_str_trim(text);
    return body.n ? (rf_span){body.p - text.p, body.p - text.p + body.n} : (rf_span){0};
}

/* Whether the line that ends `text` is short, or opens with a request that the rest of it goes on to explain. */
static bool is_one_candidate(rf_str text, size_t start)
{
    size_t length = text.n - start;
    return length <= LONG_LINE_BYTES ||
           (length <= RF_SHORT_TURN_BYTES &&
            rf_wording_read(rf_str_slice(text, start, rf_sentence_end(text, start)), false).strength >= plain_strength);
}

/* A quick test that spares most of a long text the reading: deep inside it, a request has a question mark or a label.
 */
static bool is_marked(rf_str text)
{
    enum { LABEL_BYTES = 24 };
    if (!text.n)
        return false;
    size_t n_head = RF_MIN(text.n, LABEL_BYTES);
    return memchr(text.p, '?', text.n) || memchr(text.p, ':', n_head) || memchr(text.p, '<', n_head) ||
           rf_str_find(text, RF_STR("？"), 0) != RF_NOT_FOUND || rf_str_find(text, RF_STR("؟"), 0) != RF_NOT_FOUND;
}

/* A program may send one JSON object, with the request as a field beside the text. Empty if there is no such field. */
static rf_span request_field(rf_str text, rf_span body)
{
    static rf_pattern key = {.source = "[{,]\\s*\"(?:user_)?(?:question|query|task|instruction|prompt)\"\\s*:\\s*\""};
    if (body.end == 0 || text.p[body.start] != '{' || text.p[body.end - 1] != '}')
        return (rf_span){0};
    size_t start = rf_pattern_end(&key, text), end = start;
    if (start == RF_NOT_FOUND || rf_pattern_in(&key, rf_str_from(text, start)))
        return (rf_span){0};
    while (end < body.end - 1 && text.p[end] != '"')
        end += 1 + (text.p[end] == '\\');
    return (rf_span){start, end};
}

/* With a label that has a line to itself, the line is the two, and any tag that closes them. */
static rf_span next_labelled_line(rf_str text, size_t from)
{
    enum { LABEL_LINE_BYTES = 32 };
    rf_span line = next_line(text, from);
    if (line.end - line.start > LABEL_LINE_BYTES || !rf_wording_is_label(rf_str_slice(text, line.start, line.end)))
        return line;
    rf_span next = next_line(text, line.end), closing = next_line(text, next.end);
    if (rf_str_starts(rf_str_from(text, closing.start), "</"))
        next.end = closing.end;
    return next.end - line.start <= RF_SHORT_TURN_BYTES ? (rf_span){line.start, next.end} : line;
}

static void search_message(search *s, int message, double bonus)
{
    rf_str text = s->chat->messages[message].content;
    rf_span body = body_of(text), field = request_field(text, body);
    if (field.end > field.start)
        consider(s, message, field, field, field, bonus);
    for (rf_span line = {0}; !field.end && (line = next_labelled_line(text, line.end)).start < text.n;) {
        rf_str up_to_end = rf_str_slice(text, 0, line.end);
        bool near_edge = line.start < body.start + EDGE_BYTES || line.end + RF_QUESTION_BYTES > body.end;
        bool stands_out = line.end - line.start <= RF_SHORT_TURN_BYTES && stands_alone(text, line);
        if (!near_edge && !stands_out && !is_marked(rf_str_from(up_to_end, line.start)))
            continue;
        bool whole = is_one_candidate(up_to_end, line.start);
        for (size_t at = line.start, end; at < line.end; at = end) {
            end = whole ? line.end : rf_sentence_end(up_to_end, at);
            near_edge = at < body.start + EDGE_BYTES || end + EDGE_BYTES > body.end;
            if (whole || near_edge || is_marked(rf_str_slice(text, at, end)))
                consider(s, message, body, line, (rf_span){at, end}, bonus);
        }
    }
    rank_candidates(s);
}

/* The system prompt and the turns before `newest`, the later the likelier. */
static void search_earlier(search *s, int newest, double bonus)
{
    for (int i = s->chat->n_messages - 1, n_turns = 0; i >= 0; i--) {
        rf_role role = s->chat->messages[i].role;
        if (role == RF_SYSTEM)
            search_message(s, i, bonus - 2.5);
        else if (role == RF_USER && i < newest && n_turns < EARLIER_TURNS)
            search_message(s, i, bonus - 2 - 1.5 * n_turns++);
    }
}

static void add_query(rf_question *q, rf_str text)
{
    text = rf_str_trim(text);
    if (q->query.n && text.n)
        rf_buf_putc(&q->query, '\n');
    rf_buf_put(&q->query, text);
}

/* The nearest row of text before `span` or after it, without the space around it. Empty if there is none. */
static rf_span row_beside(rf_str text, rf_span span, int direction)
{
    rf_str rest = rf_str_trim(direction < 0 ? rf_str_slice(text, 0, span.start) : rf_str_from(text, span.end));
    if (!rest.n)
        return (rf_span){0};
    rf_span row = {rest.p - text.p, rest.p - text.p + rest.n};
    const char *line_break = direction < 0 ? memrchr(rest.p, '\n', rest.n) : memchr(rest.p, '\n', rest.n);
    if (line_break && direction < 0)
        row.start = line_break - text.p + 1;
    else if (line_break)
        row.end = line_break - text.p;
    return row;
}

static rf_span joined(rf_span a, rf_span b)
{
    return (rf_span){RF_MIN(a.start, b.start), RF_MAX(a.end, b.end)};
}

static bool shares_paragraph(rf_str text, rf_span row, int direction)
{
    return !is_set_off(text, direction < 0 ? row.end : row.start - 1, -direction);
}

/* A request that was wrapped before a name or a number begins on the row above. */
static void mend_wrapping(candidate *c, rf_str text)
{
    rf_span row = row_beside(text, c->line, -1);
    if (c->passage.span.start == c->line.start && row.end && row.end - row.start <= WRAP_COLUMNS &&
        rf_is_lower(text.p[row.end - 1]) && shares_paragraph(text, row, -1) &&
        rf_wording_read(rf_str_slice(text, row.start, row.end), false).strength >= least_strength)
        c->passage.span.start = c->line.start = row.start;
}

/* Whether `row` is a heading, a quotation or someone's words, as `line` is not. */
static bool opens_otherwise(rf_str row, rf_str line)
{
    rf_str marks = opening(row);
    return marks.n && strchr("#*>:", marks.p[marks.n - 1]) && form_of(marks, 0) != form_of(opening(line), 0);
}

/* Several requests in a row are one. If any in its paragraph needs the whole text, `c` now does. */
static void gather_requests(candidate *c, rf_str text)
{
    rf_span *run = &c->passage.span;
    if (run->start > c->line.start || run->end < c->line.end)
        return;
    for (int direction = -1; direction <= 1; direction += 2)
        for (rf_span row; (row = row_beside(text, *run, direction)).end; *run = joined(*run, row)) {
            rf_span wider = joined(*run, row);
            if (row.end - row.start > LONG_LINE_BYTES || wider.end - wider.start > RF_QUESTION_BYTES)
                break;
            size_t at = row.start;
            while (at < row.end && strchr("0123456789.) ", text.p[at])) /* a list's numbering */
                at++;
            rf_wording wording = rf_wording_read(rf_str_slice(text, at, row.end), false);
            bool is_look_up = wording.specific && !wording.whole;
            if (opens_otherwise(rf_str_slice(text, row.start, row.end), rf_str_slice(text, c->line.start, c->line.end)))
                break;
            if (wording.strength < plain_strength || !(is_look_up || shares_paragraph(text, row, direction)))
                break;
            c->wording.whole = c->wording.whole ? c->wording.whole : wording.whole;
        }
    c->line = *run;
}

/* The paragraph beyond `span`, or the rest of its own, if that ends within a request's length. Otherwise empty. */
static rf_span paragraph_beside(rf_str text, rf_span span, int direction)
{
    rf_span paragraph = row_beside(text, span, direction);
    for (rf_span row = paragraph; row.end; paragraph = joined(paragraph, row)) {
        rf_span all = joined(span, paragraph);
        if (all.end - all.start > RF_QUESTION_BYTES)
            break;
        if (!(row = row_beside(text, paragraph, direction)).end || !shares_paragraph(text, row, direction))
            return paragraph;
    }
    return (rf_span){0};
}

/* A request goes on through its paragraph, and through any in which the user still speaks. */
static rf_span with_own_words(rf_str text, rf_span span, int direction)
{
    static rf_pattern own_voice = {.source = "\\b(?:(?-i:I)(?= [a-z]|['’])|my|please|your answer)\\b|"
                                             "^\\W*(?:rules|instructions|constraints|requirements|guidelines)\\W*\\n"};
    for (rf_span next; (next = paragraph_beside(text, span, direction)).end; span = joined(span, next)) {
        rf_str words = rf_str_slice(text, next.start, next.end);
        if (!shares_paragraph(text, next, direction) && !rf_pattern_in(&own_voice, words) &&
            !rf_wording_is_manner(rf_str_slice(words, 0, rf_sentence_end(words, 0))))
            break;
    }
    return span;
}

/* `span` with the rows on either side that may belong to it: the rest of a short paragraph, and a few more. */
static rf_span with_surroundings(rf_str text, rf_span span)
{
    rf_span all = span;
    for (int direction = -1; direction <= 1; direction += 2) {
        bool together = true;
        for (rf_span row, side = span; (row = row_beside(text, side, direction)).end; all = joined(all, side)) {
            together &= shares_paragraph(text, row, direction);
            size_t reach = direction < 0 ? span.start - row.start : row.end - span.end;
            if (reach > (together && row.end - row.start <= EDGE_BYTES ? PARAGRAPH_BYTES : NEARBY_BYTES))
                break;
            side = joined(side, row);
        }
    }
    return all;
}

/* A request is kept with what stands beside it, and near an end with all that lies between them: its options, or how to
 * answer. */
static bool pin(rf_question *q, const rf_chat *chat, const candidate *c, rf_error *err)
{
    rf_str text = chat->messages[c->passage.message].content;
    rf_span span = c->line.end - c->line.start <= RF_QUESTION_BYTES ? c->line : c->passage.span;
    rf_span around = with_surroundings(text, span);
    int outward = span.start < text.n - span.end ? -1 : 1;
    if (!c->commonplace && !c->faint)
        around = joined(around, with_own_words(text, with_own_words(text, span, outward), -outward));
    return rf_passages_add(&q->pins, c->passage.message, span.start < EDGE_BYTES ? 0 : around.start,
                           text.n - span.start <= RF_QUESTION_BYTES ? text.n : around.end, err);
}

/* The most plainly worded of the best says what the task is, unless they only `lend` their words to another text. */
static bool take_best(rf_question *q, const search *s, bool lend, rf_error *err)
{
    double top = RF_MAX(top_score(&s->edges), top_score(&s->middle)), plainest = 0;
    for (int i = 0; i < s->edges.n + s->middle.n; i++) {
        candidate c = i < s->edges.n ? s->edges.best[i] : s->middle.best[i - s->edges.n];
        if (c.score <= top - margin)
            continue;
        mend_wrapping(&c, s->chat->messages[c.passage.message].content);
        gather_requests(&c, s->chat->messages[c.passage.message].content);
        rf_str request = rf_str_trim(rf_passage_text(s->chat, c.passage));
        if (rf_str_find(rf_buf_str(&q->query), request, 0) == RF_NOT_FOUND)
            add_query(q, request);
        q->found |= !c.commonplace && !c.faint;
        double plainness = c.wording.strength + (c.wording.whole && c.place > 0 ? 1.25 : 0);
        if (!lend && !c.faint && plainness > plainest) {
            plainest = plainness;
            q->whole = c.wording.whole;
        }
        if (!rf_array_push(&q->requests, c.passage, err) || !pin(q, s->chat, &c, err))
            return false;
    }
    return true;
}

/* A short first or last line may be an instruction, in any language, and costs little. */
static bool pin_edges(rf_question *q, rf_str text, int message, rf_error *err)
{
    rf_span body = body_of(text), first = next_line(text, 0);
    const char *last_break = body.end ? memrchr(text.p, '\n', body.end) : NULL;
    size_t last = last_break ? last_break - text.p + 1 : 0;
    return (first.end > EDGE_BYTES || rf_passages_add(&q->pins, message, 0, first.end, err)) &&
           (text.n - last > EDGE_BYTES || rf_passages_add(&q->pins, message, last, text.n, err));
}

/* Where the paste that `row` opens ends, if `row` is a tag, or a fence or rule that comes just once more. Otherwise 0.
 */
static size_t end_of_frame(rf_str text, rf_span row)
{
    static rf_pattern tag = {.source = "^<\\w{1,30}(?=(?: [^<>]*)?>$)"},
                      fence = {.source = "^(?:`{3,}|~{3,}|\"{3}|'{3}|-{3,}|={3,})(?=\\w*$)"};
    rf_str words = rf_str_trim(rf_str_slice(text, row.start, row.end));
    size_t n = rf_pattern_end(&tag, words), last = 0;
    if (n != RF_NOT_FOUND) {
        char closing[40];
        snprintf(closing, sizeof closing, "</%.*s>", (int)n - 1, words.p + 1);
        for (size_t at = row.end; (at = rf_str_find(text, rf_cstr(closing), at)) != RF_NOT_FOUND; at++)
            last = at;
    } else if ((n = rf_pattern_end(&fence, words)) != RF_NOT_FOUND) {
        words.n = n;
        last = rf_str_find(text, words, row.end);
        if (last == RF_NOT_FOUND || rf_str_find(text, words, last + n) != RF_NOT_FOUND)
            return 0;
    }
    return last;
}

/* If the user has marked where the paste begins and ends, all outside it is the request. */
static bool pin_frame(rf_question *q, rf_str text, int message, rf_error *err)
{
    enum { MAX_ROWS = 64 };
    rf_span row = {0};
    for (int i = 0; i < MAX_ROWS && (row = row_beside(text, row, 1)).end && row.end <= RF_QUESTION_BYTES; i++) {
        size_t end = end_of_frame(text, row);
        if (end && text.n - end <= RF_QUESTION_BYTES)
            return rf_passages_add(&q->pins, message, 0, row.end, err) &&
                   rf_passages_add(&q->pins, message, end, text.n, err);
    }
    return true;
}

static bool read_short_turn(rf_question *q, search *s, int newest, rf_error *err)
{
    rf_str text = s->chat->messages[newest].content;
    rf_wording wording = rf_wording_read(text, s->follow_up);
    q->whole = wording.whole;
    q->found = wording.specific || wording.whole;
    if (wording.leans && !wording.whole)
        search_earlier(s, newest, 0);
    if (!take_best(q, s, q->found || s->follow_up, err))
        return false;
    add_query(q, text);
    return rf_passages_add(&q->pins, newest, 0, text.n, err);
}

/* Whether a likely request ends the text or has a paragraph to itself, as the questions of a dialogue do not. */
static bool has_request_apart(const search *s, rf_str text)
{
    for (const candidate *c = s->edges.best; c < s->edges.best + s->edges.n; c++)
        if (c->score >= sure_score && (c->passage.span.end >= body_of(text).end || stands_alone(text, c->line)))
            return true;
    return false;
}

static bool read_long_turn(rf_question *q, search *s, int newest, rf_error *err)
{
    rf_str text = s->chat->messages[newest].content;
    search_message(s, newest, 0);
    if (s->first_paste && s->n_inside >= MANY_REQUESTS && !has_request_apart(s, text))
        search_earlier(s, newest, 2);
    else if (top_score(&s->edges) < sure_score)
        search_earlier(s, newest, 0);
    if (!take_best(q, s, false, err))
        return false;
    if (!q->query.n) {
        add_query(q, rf_str_slice(text, 0, rf_utf8_floor(text, RF_MIN(next_line(text, 0).end, EDGE_BYTES))));
        add_query(q, rf_str_from(text, rf_utf8_floor(text, text.n - EDGE_BYTES)));
    }
    return pin_edges(q, text, newest, err) && pin_frame(q, text, newest, err);
}

static bool fills_its_lines(rf_str text, size_t start, size_t end)
{
    return (start == 0 || text.p[start - 1] == '\n') && !rf_str_trim(rf_line_at(text, end)).n;
}

/* The client's query stands in for the one that was found. It is pinned where the newest turn spells it as a request;
 * a keyword inside the paste is evidence, which the scorer must see. */
static bool take_named(rf_question *q, const rf_chat *chat, int newest, rf_str named, bool follow_up, rf_error *err)
{
    rf_str text = chat->messages[newest].content;
    size_t last = RF_NOT_FOUND;
    for (size_t at = 0; (at = rf_str_find(text, named, at)) != RF_NOT_FOUND; at += named.n)
        last = at;
    add_query(q, named);
    q->found = true;
    rf_wording wording = named.n <= RF_QUESTION_BYTES ? rf_wording_read(named, follow_up) : (rf_wording){0};
    q->whole = wording.whole;
    if (last != RF_NOT_FOUND && (wording.strength >= plain_strength || fills_its_lines(text, last, last + named.n)))
        return rf_passages_add(&q->pins, newest, last, last + named.n, err) && pin_edges(q, text, newest, err);

    rf_question *unnamed = rf_question_find(chat, (rf_str){0}, err);
    bool ok = unnamed && rf_passages_append(&q->pins, &unnamed->pins, err);
    rf_question_free(unnamed);
    return ok;
}

/* A tool's result answers its call, whose arguments say what was sought. */
static void add_calls(rf_question *q, const rf_chat *chat, int newest)
{
    for (int i = chat->n_messages - 1; i > newest; i--) {
        const rf_message *m = &chat->messages[i];
        for (int c = 0; c < m->n_calls; c++)
            if (m->calls[c].arguments.n <= EDGE_BYTES)
                add_query(q, m->calls[c].arguments);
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

rf_question *rf_question_find(const rf_chat *chat, rf_str named, rf_error *err)
{
    rf_question *q = rf_alloc(1, sizeof *q, err);
    if (!q || !chat->n_messages)
        return q;
    int newest = RF_MAX(rf_chat_newest_user(chat), 0); /* with no user, the first message sets the task */

    search s = {.chat = chat, .err = err};
    size_t length = chat->messages[newest].content.n, longest_earlier = 0;
    for (int i = 0; i < newest; i++) {
        s.follow_up |= chat->messages[i].role == RF_ASSISTANT && longest_earlier > RF_QUESTION_BYTES;
        longest_earlier = RF_MAX(longest_earlier, chat->messages[i].content.n);
    }
    bool is_short = length <= RF_SHORT_TURN_BYTES || (length <= RF_QUESTION_BYTES && longest_earlier > 2 * length);
    s.follow_up &= is_short;
    s.first_paste = longest_earlier <= RF_SHORT_TURN_BYTES;
    named = rf_str_trim(named);
    bool ok = named.n    ? take_named(q, chat, newest, named, s.follow_up, err)
              : is_short ? read_short_turn(q, &s, newest, err)
                         : read_long_turn(q, &s, newest, err);
    add_calls(q, chat, newest);
    rf_passages_tidy(&q->pins);
    rf_passages_tidy(&q->requests);
    free(s.unranked.items);
    if (ok && !s.failed && rf_buf_check(&q->query, err))
        return q;
    rf_question_free(q);
    return NULL;
}

void rf_question_free(rf_question *question)
{
    if (!question)
        return;
    rf_buf_free(&question->query);
    free(question->pins.items);
    free(question->requests.items);
    free(question);
}
