/* find_question.c: reads lines of {"messages": [[role, content], ...]} and prints what the planner finds in each. */
#include <stdio.h>

#include "base/macros.h"
#include "plan/question/question.h"

static json_t *describe(const rf_chat *chat, const rf_question *q)
{
    json_t *pins = json_array();
    for (size_t i = 0; i < q->pins.n; i++)
        json_array_append_new(pins, rf_json_string(rf_passage_text(chat, q->pins.items[i])));
    return json_pack("{s:o, s:o, s:b, s:s?}", "query", rf_json_string(rf_buf_str(&q->query)), "pins", pins, "found",
                     q->found, "whole", rf_whole_task_name(q->whole));
}

static bool answer(const json_t *list, rf_error *err)
{
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    rf_message *messages = rf_alloc(json_array_size(list), sizeof *messages, err);
    if (!messages)
        return false;
    rf_chat chat = {messages, .n_messages = (int)json_array_size(list)};
    for (int i = 0; i < chat.n_messages; i++) {
        const json_t *pair = json_array_get(list, i);
        messages[i].content = rf_json_str(json_array_get(pair, 1));
        for (size_t role = 0; role < RF_COUNT(roles); role++)
            if (rf_str_is(rf_json_str(json_array_get(pair, 0)), roles[role]))
                messages[i].role = (rf_role)role;
    }
    rf_question *q = rf_question_find(&chat, (rf_str){0}, err);
    json_t *result = q ? describe(&chat, q) : NULL;
    bool ok = result && json_dumpf(result, stdout, JSON_ENSURE_ASCII) == 0 && putchar('\n') != EOF;
    json_decref(result);
    rf_question_free(q);
    free(messages);
    return ok;
}

int main(void)
{
    rf_error err = {.message = "cannot print"};
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    for (ssize_t n; ok && (n = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = rf_json_parse((rf_str){line, n}, &err);
        ok = request && answer(json_object_get(request, "messages"), &err);
        json_decref(request);
    }
    free(line);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    return !ok;
}
