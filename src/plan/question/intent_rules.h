/* intent_rules.h: whether a short text is a request, and of what kind. Rules for English, with the question marks
 * and the commonest task words of other languages.
 *
 * The two mistakes do not cost the same: compressing for a task that needs everything gives a wrong answer, and
 * reading everything for a look-up only a slow one. So an unclear request counts as needing the whole text. */
#pragma once

#include "base/str.h"

enum { RF_PLAIN_STRENGTH = 4 };

/* What a request asks for, if it needs the whole text. */
typedef enum {
    RF_WHOLE_NONE, /* it does not */
    RF_WHOLE_SUMMARY,
    RF_WHOLE_TRANSLATION,
    RF_WHOLE_REWRITE,
    RF_WHOLE_COUNT,
    RF_WHOLE_LIST,
    RF_WHOLE_JUDGEMENT,
    RF_WHOLE_EVERY_PART,
    RF_WHOLE_WRITING,
    RF_WHOLE_OVERVIEW, /* it names nothing to look for */
    RF_WHOLE_OTHER,    /* by the classifier */
    RF_WHOLE_UNKNOWN,  /* it is in a language that the rules do not know */
} rf_whole_task;

const char *rf_whole_task_name(rf_whole_task task); /* "a summary"; NULL for RF_WHOLE_NONE */

typedef struct {
    double strength; /* how much it reads as a request: 0 not at all, 2 perhaps, RF_PLAIN_STRENGTH or more plainly */
    bool specific;   /* it names something to look for */
    bool needs_previous; /* it needs the previous question: "and when did he leave?" */
    rf_whole_task whole;
} rf_intent;

/* `follow_up`: the model has already answered about the document, so "that" and "it" may mean the answer. */
rf_intent rf_intent_read(rf_str text, bool follow_up);

/* Whether the text only announces a request: "Question:", "<query>". */
bool rf_intent_is_label(rf_str text);

/* Whether the sentence only says how to answer: "Reply in JSON." rf_intent_read skips those. */
bool rf_intent_is_manner(rf_str sentence);

/* Whether the text is words, none of which marks it as English. The rules may then miss that it is a request. */
bool rf_intent_may_be_foreign(rf_str text);

/* Where the sentence that starts at `from` ends, its trailing space included. A line break ends one too. */
size_t rf_sentence_end(rf_str text, size_t from);
