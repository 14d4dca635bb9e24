#include "multipass/prompts.h"

#define NONE "NONE"

/* For a piece of the text, for a group of notes, and for the final answer. */
static const struct {
    const char *note, *merge, *answer;
} instructions[] = {
    [RF_NOTES_SUMMARY] =
        {
            "Do not carry out the request yet. Summarise this part from its beginning to its end, with the names, "
            "numbers and details that the request will need.",
            "Do not carry out the request yet. Merge these notes into one shorter summary that covers every part, in "
            "order, with the names, numbers and details that the request will need.",
            "Draw on all of the parts.",
        },
    [RF_NOTES_COUNT] =
        {
            "Work on this part alone. Briefly list each item in it that the request counts or adds up, one to a line, "
            "with its value. Then give the count, and any sum, for this part. If it has no such item, write only " NONE
            ".",
            "Merge these notes into one. The parts do not overlap, so add up their counts and sums. Keep the items "
            "themselves only if the request needs them.",
            "The parts do not overlap, so a total is the sum over all of them.",
        },
    [RF_NOTES_FINDINGS] =
        {
            "Work on this part alone. Write down everything in it that the request needs, one item to a line, with "
            "exact names, numbers and wording. If the request looks for the largest, first or best, give this part's "
            "candidates with their values. If it is about the text in general, summarise this part. If this part has "
            "nothing for the request, write only " NONE ".",
            "Merge these notes into one. Keep every item that the request needs, with its exact names and numbers. "
            "Leave out only repeats and what the request does not need.",
            "Leave out nothing in them that the request asks for.",
        },
};

rf_notes_kind rf_notes_kind_of(rf_whole_task task)
{
    switch (task) {
    case RF_WHOLE_SUMMARY:
    case RF_WHOLE_OVERVIEW:
    case RF_WHOLE_JUDGEMENT:
    case RF_WHOLE_WRITING:
        return RF_NOTES_SUMMARY;
    case RF_WHOLE_COUNT:
        return RF_NOTES_COUNT;
    default:
        return RF_NOTES_FINDINGS;
    }
}

static void write_tagged(rf_buf *out, const char *tag, rf_str text)
{
    rf_buf_printf(out, "<%s>\n", tag);
    while (text.n && rf_is_space(text.p[text.n - 1]))
        text.n--;
    rf_buf_put(out, text);
    rf_buf_printf(out, "\n</%s>\n\n", tag);
}

void rf_note_prompt_write(rf_buf *out, const rf_note_prompt *prompt)
{
    write_tagged(out, prompt->is_merge ? "notes" : "part", prompt->piece);
    rf_buf_puts(out, prompt->is_merge ? "Above are notes on some parts of a long text."
                                      : "Above is one part of a long text. The other parts are read separately.");
    rf_buf_puts(out, " This request is about the whole text:\n\n");
    write_tagged(out, "request", prompt->request);
    rf_buf_puts(out, prompt->is_merge ? instructions[prompt->kind].merge : instructions[prompt->kind].note);
    if (prompt->kind == RF_NOTES_SUMMARY)
        rf_buf_printf(out, " Use at most %d words.", prompt->n_words);
}

bool rf_note_is_none(rf_str note)
{
    note = rf_str_trim(note);
    if (rf_str_ends(note, "."))
        note.n--;
    return note.n == strlen(NONE) && strncasecmp(note.p, NONE, note.n) == 0;
}

void rf_final_prompt_write(rf_buf *out, rf_notes_kind kind, rf_str notes)
{
    write_tagged(out, "notes", notes.n ? notes : RF_STR("No part of the text has anything for this request."));
    rf_buf_printf(out,
                  "The text marked [...] was too long to show, so you read all of it in parts and took the notes "
                  "above. %s Reply to the message below as if you had the text itself, in the language that it calls "
                  "for, and do not mention the notes or the parts.\n\n",
                  instructions[kind].answer);
}
