/* ask.c: the dialect of the dashboard's chat. It reads a chat request, and streams progress, the spans of the messages
 * that were kept, the reply's text with its token count so far, and the report. */
#include "server/api/answer.h"

static void read_question(rf_reader *reader)
{
    rf_chat_read(reader, RF_THINKING_AUTO);
    rf_read_forwarded(reader, "messages max_tokens");
    reader->request->compress.tells_kept = true;
    reader->options.streamed = true;
    reader->options.n_choices = 1;
}

static void begin(rf_answer *answer)
{
    rf_answer_emit(answer, json_pack("{s:s, s:i}", "type", "begin", "prompt_tokens", answer->usage.prompt));
}

static void progress(rf_answer *answer, const rf_event *event)
{
    const char *stage = event->scoring ? "scoring" : "reading";
    if (event->kind == RF_EVENT_KEPT)
        rf_answer_emit(answer,
                       json_pack("{s:s, s:o}", "type", "kept", "spans", rf_spans_json(event->spans, event->n_spans)));
    else
        rf_answer_emit(answer, json_pack("{s:s, s:s, s:f}", "type", "progress", "stage",
                                         event->encoding ? "encoding" : stage, "share_done", event->share_done));
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    (void)tokens;
    rf_answer_emit(answer,
                   json_pack("{s:s, s:o, s:i}", "type", part->kind == RF_ANSWER_REASONING ? "reasoning" : "text",
                             "text", rf_json_string(text), "reply_tokens", answer->n_tokens_so_far));
}

static void end(rf_answer *answer)
{
    rf_answer_emit(answer,
                   json_pack("{s:s, s:b, s:o}", "type", "done", "cut_short", rf_choice_is_cut_short(answer->choice),
                             "report", rf_activity_report_json(&answer->report)));
}

const rf_dialect rf_dashboard_dialect = {
    .read = read_question,
    .begin = begin,
    .progress = progress,
    .grow_part = grow_part,
    .end = end,
    .fail = rf_messages_fail,
    .heartbeat = rf_messages_heartbeat,
};
