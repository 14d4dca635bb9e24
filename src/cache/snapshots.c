#include "cache/snapshots.h"

#include <assert.h>

#include "backend/ops.h"
#include "base/macros.h"

/* A snapshot that closely follows another saves less than it costs, so each kind of point has a minimum gap. */
enum {
    RESUME_POINT_GAP = RF_PAGE_TOKENS,
    EDIT_POINT_GAP = 256,
    MIN_INTERVAL = 1024,
    MAX_INTERVALS = 5,
    QUESTION_TOKENS = 256, /* the end of a long message, which changes when the same text gets another question */
};

/* Inserts a point, unless it is past `limit` or less than `min_gap` after the previous one. */
static void add_point(rf_snapshot_points *points, int n_tokens, int limit, int min_gap, bool is_resume_point)
{
    int at = 0;
    while (at < points->n && points->items[at].n_tokens <= n_tokens)
        at++;
    int previous = at ? points->items[at - 1].n_tokens : 0;
    if (n_tokens > limit || n_tokens - previous < min_gap)
        return;
    assert(points->n < RF_MAX_SNAPSHOT_POINTS);
    memmove(points->items + at + 1, points->items + at, (points->n - at) * sizeof *points->items);
    points->items[at] = (rf_snapshot_point){n_tokens, is_resume_point};
    points->n++;
}

/* The last turn boundary at or before `n_tokens`, or 0. */
static int turn_start(const rf_prompt *prompt, int n_tokens)
{
    int start = 0;
    for (size_t i = 0; i < prompt->boundaries.n && prompt->boundaries.items[i] <= n_tokens; i++)
        start = prompt->boundaries.items[i];
    return start;
}

/* The first turn boundary that is not close to the start, or 0. It usually ends the system prompt and the tools. */
static int system_prompt_end(const rf_prompt *prompt)
{
    for (size_t i = 0; i < prompt->boundaries.n; i++)
        if (prompt->boundaries.items[i] >= RESUME_POINT_GAP)
            return prompt->boundaries.items[i];
    return 0;
}

/* Evenly spaced points serve an edit anywhere. Each moves back to the start of its turn if that is near. */
static void add_interval_points(rf_snapshot_points *points, const rf_prompt *prompt, int last, int chunk_rows)
{
    int interval = chunk_rows;
    while (interval < MIN_INTERVAL || interval * (MAX_INTERVALS + 1) < last)
        interval *= 2;
    for (int at = interval; at < last; at += interval) {
        int start = turn_start(prompt, at);
        int n_tokens = at - start < interval / 2 ? start : at;
        add_point(points, n_tokens, last - QUESTION_TOKENS, interval / 2, false);
    }
}

rf_snapshot_points rf_snapshot_points_choose(const rf_prompt *prompt, int chunk_rows)
{
    rf_snapshot_points points = {0};
    int last = (int)prompt->tokens.n - 1;
    int reply_start = turn_start(prompt, last);
    int last_message_start = turn_start(prompt, reply_start - 1);

    /* For a new chat with the same system prompt. */
    add_point(&points, system_prompt_end(prompt), last, RESUME_POINT_GAP, true);
    /* For the next user turn, at which the template drops the tool loop's reasoning. */
    add_point(&points, prompt->loop_start, last, 1, true);
    /* For the next turn, in whose history the generation prompt is rendered differently. */
    add_point(&points, reply_start, last, 1, true);
    /* For a retry. */
    add_point(&points, last, last, reply_start ? RESUME_POINT_GAP : 1, true);

    /* For an edit of the last message, or of any other. */
    add_point(&points, last_message_start, last, EDIT_POINT_GAP, false);
    add_interval_points(&points, prompt, last, chunk_rows);
    /* For the same long message, or the same images, with another question. */
    int question_start = (last - QUESTION_TOKENS) / RF_PAGE_TOKENS * RF_PAGE_TOKENS;
    if (prompt->images.n)
        question_start = RF_MAX(question_start, rf_prompt_image_end(&prompt->images.items[prompt->images.n - 1]));
    if (question_start > last_message_start)
        add_point(&points, question_start, last, EDIT_POINT_GAP, false);
    return points;
}

const rf_snapshot_point *rf_snapshot_points_from(const rf_snapshot_points *points, int n_tokens)
{
    for (int i = 0; i < points->n; i++)
        if (points->items[i].n_tokens >= n_tokens)
            return &points->items[i];
    return NULL;
}
