#include "multipass/map_reduce.h"

#include "base/macros.h"
#include "chat/estimate.h"
#include "multipass/material.h"
#include "multipass/notes.h"
#include "request/stream_writer.h"
#include "upstream/body.h"
#include "upstream/json_fields.h"

enum {
    MAX_PIECE_TOKENS = 16384, /* a model overlooks more in a longer piece, and attention costs more */
    MAX_NOTE_TOKENS = 2048,
    MIN_ROOM_TOKENS = 48,     /* for a piece, and for the notes */
    INSTRUCTION_TOKENS = 120, /* of prompts.c, as rf_estimate_tokens counts them */
};

/* Each round fills this share of what is left of the progress bar. */
static const double ROUND_PROGRESS = 0.85;

typedef struct {
    rf_run *run;
    rf_material material;
    rf_note_taker taker;
    rf_pieces notes;
    int n_merges;
    double share_done;
} map_reduce;

/* The error is about the client's prompt, whichever pass did not fit. */
static bool fail_overflow(const map_reduce *m, const char *why, rf_error *err)
{
    const rf_split *split = &m->run->split;
    *err = (rf_error){0};
    rf_error_set(err, RF_ERR_OVERFLOW,
                 "the prompt has %d tokens, too many for the context of %d, and it cannot be read in pieces because "
                 "%s; shorten it, ask for less or raise --context",
                 split->n_prompt, split->n_context, why);
    err->n_tokens = split->n_prompt;
    err->max_tokens = split->n_prompt > split->n_context ? split->n_context : split->max_prompt;
    return false;
}

/* `scale` is the model's tokens for each estimated token of text. */
static double count_system_tokens(const rf_chat *chat, double scale)
{
    double n_tokens = 0;
    for (const rf_message *m = chat->messages; m < chat->messages + chat->n_messages; m++)
        if (m->role == RF_SYSTEM)
            n_tokens += scale * rf_estimate_tokens(m->content) + rf_chat_image_tokens(&(rf_chat){m, .n_messages = 1});
    return n_tokens;
}

/* Finds the text and the request, and shares out the context. The images stay in the chat for the final answer. */
static bool prepare(map_reduce *m, rf_error *err)
{
    const rf_request *request = m->run->request;
    const rf_split *split = &m->run->split;
    int n_image_tokens = rf_chat_image_tokens(&request->chat), max_text = split->max_prompt - n_image_tokens;
    double scale = (double)RF_MAX(split->n_prompt - n_image_tokens, 1) / rf_material_estimate(&request->chat);
    m->notes.token_scale = scale;
    if (!rf_material_find(&m->material, request, (int)(max_text / 2.0 / scale), err))
        return false;

    rf_note_taker *taker = &m->taker;
    *taker = (rf_note_taker){m->run, rf_notes_kind_of(m->material.question->whole),
                             .request = rf_buf_str(&m->material.request)};
    int n_around_piece = rf_estimate_tokens(taker->request) + INSTRUCTION_TOKENS;
    int n_around_notes = rf_material_estimate(&m->material.remainder) + INSTRUCTION_TOKENS;
    int n_free = split->n_context - (int)(count_system_tokens(&request->chat, scale) + n_around_piece * scale);
    taker->max_note_tokens = RF_MIN(n_free / 4, MAX_NOTE_TOKENS);
    taker->max_total_tokens = max_text - (int)(n_around_notes * scale);
    /* If it can, the size of a piece does not depend on the request, so that another request finds it in the cache. */
    taker->max_piece_tokens = RF_MIN(RF_MIN(split->n_context * 5 / 8, n_free * 3 / 4), MAX_PIECE_TOKENS);

    if (!m->material.text.n || RF_MIN(taker->max_piece_tokens, taker->max_total_tokens) < MIN_ROOM_TOKENS)
        return fail_overflow(m, "the system text, images and the request leave no room for one", err);
    return true;
}

static bool run_round(map_reduce *m, const rf_pieces *source, bool is_merge, int *n_pieces, rf_error *err)
{
    rf_progress_range progress = {m->share_done, m->share_done + ROUND_PROGRESS * (1 - m->share_done)};
    m->share_done = progress.end;
    if (rf_notes_take(&m->taker, source, is_merge, progress, &m->notes, n_pieces, err))
        return true;
    return err->code == RF_ERR_OVERFLOW && fail_overflow(m, "even the smallest piece does not fit", err);
}

static bool map(map_reduce *m, rf_error *err)
{
    const rf_chat *chat = &m->run->request->chat;
    const rf_passages *text = &m->material.text;
    bool spans_messages = text->items[0].message != text->items[text->n - 1].message;
    rf_pieces source = {.token_scale = m->notes.token_scale};
    bool ok = true;
    for (size_t i = 0; ok && i < text->n; i++) {
        rf_passage passage = text->items[i];
        const char *label = chat->messages[passage.message].role == RF_USER ? "\n\nUser:\n" : "\n\nAssistant:\n";
        ok = rf_pieces_add_text(&source, rf_cstr(spans_messages ? label : NULL), rf_passage_text(chat, passage), err);
    }
    ok = ok && run_round(m, &source, false, &m->run->earlier.n_pieces, err);
    rf_pieces_free(&source);
    return ok;
}

/* Merges the notes until they fit. A round that saves under a tenth shows that they never will. */
static bool reduce(map_reduce *m, rf_error *err)
{
    bool ok = true;
    while (ok && m->notes.n_tokens > m->taker.max_total_tokens) {
        rf_pieces earlier = m->notes;
        m->notes = (rf_pieces){.token_scale = earlier.token_scale};
        m->n_merges++;
        int n_groups;
        ok = run_round(m, &earlier, true, &n_groups, err);
        if (ok && m->notes.n_tokens > m->taker.max_total_tokens && m->notes.n_tokens > 0.9 * earlier.n_tokens)
            ok = fail_overflow(m, "the model's notes on the pieces do not fit either", err);
        rf_pieces_free(&earlier);
    }
    return ok;
}

/* The final answer */

/* Gives the message a copy of its images, as they are once `n_bytes` have been put before its text. Those that
 * begin it still do. */
static bool copy_images(rf_message *message, size_t n_bytes, rf_arena *arena, rf_error *err)
{
    rf_message_image *images = rf_arena_alloc(arena, message->n_images, sizeof *images, err);
    for (int i = 0; images && i < message->n_images; i++) {
        images[i] = message->images[i];
        if (images[i].span.start)
            images[i].span = (rf_span){images[i].span.start + n_bytes, images[i].span.end + n_bytes};
    }
    message->images = images;
    return images != NULL;
}

/* The remainder of the chat, with the notes before the user's newest message. The request gets a copy of the text. */
static bool fill_final_chat(rf_request *request, const map_reduce *m, rf_error *err)
{
    const rf_chat *remainder = &m->material.remainder;
    rf_message *messages = rf_arena_alloc(&request->arena, remainder->n_messages, sizeof *messages, err);
    if (!messages)
        return false;
    int newest_user = rf_chat_newest_user(remainder);
    rf_buf notes = {0}, newest = {0};
    for (size_t i = 0; i < m->notes.units.n; i++)
        rf_buf_put(&notes, m->notes.units.items[i].text);
    rf_final_prompt_write(&newest, m->taker.kind, rf_buf_str(&notes));
    rf_buf_put(&newest, remainder->messages[newest_user].content);

    bool ok = rf_buf_check(&notes, err) && rf_buf_check(&newest, err);
    for (int i = 0; ok && i < remainder->n_messages; i++) {
        messages[i] = remainder->messages[i];
        rf_str content = i == newest_user ? rf_buf_str(&newest) : messages[i].content;
        messages[i].content = rf_arena_copy(&request->arena, content, err);
        ok = messages[i].content.p &&
             copy_images(&messages[i], content.n - remainder->messages[i].content.n, &request->arena, err);
    }
    rf_buf_free(&notes);
    rf_buf_free(&newest);
    request->chat.messages = messages;
    request->chat.n_messages = remainder->n_messages;
    return ok;
}

/* An upstream gets a relayed request's own body, so the final chat is written into a copy of that. */
static bool update_relayed_body(rf_request *request, const map_reduce *m, rf_error *err)
{
    const rf_request *sent = m->run->request;
    json_t *messages =
        rf_body_messages(json_object_get(sent->passed, "messages"), &sent->chat, &request->chat, m->material.removed);
    request->passed = rf_json_with(rf_shallow_copy(sent->passed), "messages", messages);
    return json_array_append_new(request->held, request->passed) == 0 || rf_fail_memory(err);
}

static void write_reason(const map_reduce *m)
{
    rf_report *report = &m->run->earlier;
    report->reason[0] = '\0';
    rf_report_note(report, "%s", m->run->split.why);
    rf_report_note(report,
                   "the prompt does not fit, so the model read all of it in %d piece%s and answered from its notes",
                   report->n_pieces, report->n_pieces == 1 ? "" : "s");
    if (m->n_merges)
        rf_report_note(report, "the notes were merged in %d round%s", m->n_merges, m->n_merges == 1 ? "" : "s");
    if (m->taker.n_cut_summaries)
        rf_report_note(report, "%d of the notes ran too long and were cut short", m->taker.n_cut_summaries);
}

static bool answer(map_reduce *m, rf_error *err)
{
    rf_run *run = m->run;
    rf_request *request = rf_request_copy(run->request, err);
    if (!request)
        return false;
    request->is_admitted = true;
    request->compress = (rf_compress_options){.mode = RF_COMPRESS_OFF};
    if (!fill_final_chat(request, m, err) || (request->is_relayed && !update_relayed_body(request, m, err))) {
        rf_request_free(request);
        return false;
    }
    write_reason(m);
    rf_stream *pass = rf_engine_submit(run->engine, request, err);
    return pass && rf_run_forward(run, pass, (rf_progress_range){m->share_done, 1}, err);
}

/* The notes' tokens are estimated. If the final prompt overflows after all, they are merged further. */
static bool reduce_and_answer(map_reduce *m, rf_error *err)
{
    while (reduce(m, err)) {
        if (answer(m, err))
            return true;
        if (err->code != RF_ERR_OVERFLOW || m->run->has_output)
            return false;
        m->taker.max_total_tokens = m->notes.n_tokens * 3 / 4;
        if (m->taker.max_total_tokens < MIN_ROOM_TOKENS)
            return fail_overflow(m, "the system text and the request leave no room for notes", err);
    }
    return false;
}

/* The model reads all of the messages. */
static bool write_kept(const rf_run *run, rf_error *err)
{
    const rf_chat *chat = &run->request->chat;
    rf_span all = {0};
    for (int i = 0; i < chat->n_messages; i++)
        all.end += chat->messages[i].content.n;
    rf_event kept = {RF_EVENT_KEPT, .spans = &all, .n_spans = 1};
    return !run->request->compress.tells_kept || rf_stream_write(run->stream, &kept, err);
}

bool rf_map_reduce(rf_run *run, rf_error *err)
{
    map_reduce m = {.run = run};
    run->earlier.score_ms = run->split.score_ms;
    run->earlier.signals = run->split.signals;
    bool ok = prepare(&m, err) && write_kept(run, err) && map(&m, err) && reduce_and_answer(&m, err);
    rf_pieces_free(&m.notes);
    rf_material_free(&m.material);
    return ok;
}
