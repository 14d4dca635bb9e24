#include "server/api/openai.h"

#include <math.h>

static const char *finish_reason(rf_finish finish)
{
    static const char *const reasons[] = {
        [RF_FINISH_END] = "stop",
        [RF_FINISH_STOP_STRING] = "stop",
        [RF_FINISH_LENGTH] = "length",
        [RF_FINISH_TOOL_CALLS] = "tool_calls",
        [RF_FINISH_FILTERED] = "content_filter",
    };
    return reasons[finish];
}

static json_t *choice_json(const rf_choice *choice, bool ended, json_t *fields)
{
    json_t *json = rf_json_merge(json_pack("{s:i}", "index", choice->index), fields);
    return rf_json_with(json, "finish_reason", ended ? json_string(finish_reason(choice->finish)) : json_null());
}

static json_t *usage_json(rf_usage usage)
{
    return json_pack("{s:i, s:i, s:i, s:{s:i}, s:{s:i}}", "prompt_tokens", usage.prompt, "completion_tokens",
                     usage.reply, "total_tokens", usage.prompt + usage.reply, "prompt_tokens_details", "cached_tokens",
                     usage.cached, "completion_tokens_details", "reasoning_tokens", usage.reasoning);
}

static json_t *envelope(const rf_answer *answer, const rf_openai_names *names, json_t *choices)
{
    return json_pack("{s:s+, s:s, s:I, s:o, s:o}", "id", names->id_prefix, answer->id.text, "object",
                     answer->options.streamed ? names->chunk : names->whole, "created", answer->created, "model",
                     rf_json_string(rf_cstr(answer->model)), "choices", choices);
}

json_t *rf_openai_whole(const rf_answer *answer, const rf_openai_names *names, json_t *(*fields)(const rf_choice *))
{
    json_t *choices = json_array();
    for (int i = 0; i < answer->options.n_choices; i++)
        choices = rf_json_push(choices, choice_json(&answer->choices[i], true, fields(&answer->choices[i])));
    return rf_json_with(envelope(answer, names, choices), "usage", usage_json(answer->usage));
}

static json_t *chunk_json(const rf_answer *answer, const rf_openai_names *names, bool ended, json_t *fields)
{
    json_t *chunk = envelope(answer, names, json_pack("[o]", choice_json(answer->choice, ended, fields)));
    return answer->options.with_usage ? rf_json_with(chunk, "usage", json_null()) : chunk;
}

void rf_openai_chunk(rf_answer *answer, const rf_openai_names *names, json_t *fields)
{
    rf_answer_emit(answer, chunk_json(answer, names, false, fields));
}

void rf_openai_prefill(rf_answer *answer, const rf_openai_names *names, json_t *fields, json_t *progress)
{
    rf_answer_emit(answer, rf_json_with(chunk_json(answer, names, false, fields), "prompt_progress", progress));
}

void rf_openai_end(rf_answer *answer, const rf_openai_names *names, json_t *fields)
{
    json_t *last = chunk_json(answer, names, true, fields);
    if (!answer->done) {
        rf_answer_emit(answer, last);
        return;
    }
    if (answer->options.with_usage) {
        rf_answer_emit(answer, last);
        last = rf_json_with(envelope(answer, names, json_array()), "usage", usage_json(answer->usage));
    }
    rf_answer_emit(answer, rf_answer_with_report(answer, last));
    rf_buf_puts(&answer->out.text, "data: [DONE]\n\n");
}

void rf_openai_fail(rf_answer *answer)
{
    rf_answer_emit(answer, rf_openai_error(rf_error_status(&answer->error), &answer->error));
}

json_t *rf_openai_logprob(float logprob)
{
    const double impossible = -9999; /* JSON has no infinity; OpenAI uses this value instead */
    return isnan(logprob) ? json_null() : json_real(fmax(logprob, impossible));
}

json_t *rf_openai_bytes(rf_str text)
{
    json_t *bytes = json_array();
    for (size_t i = 0; i < text.n; i++)
        bytes = rf_json_push(bytes, json_integer((unsigned char)text.p[i]));
    return bytes;
}

static json_t *logprob_json(rf_logprob entry)
{
    return json_pack("{s:o, s:o, s:o}", "token", rf_json_string(entry.text), "logprob",
                     rf_openai_logprob(entry.logprob), "bytes", rf_openai_bytes(entry.text));
}

json_t *rf_openai_scored_token(const void *source, size_t index)
{
    const rf_choice *choice = source;
    json_t *top = json_array();
    for (size_t rank = 0; rank < choice->tokens.items[index].n_top; rank++)
        top = rf_json_push(top, logprob_json(rf_choice_alternative(choice, index, rank)));
    return rf_json_with(logprob_json(rf_choice_chosen(choice, index)), "top_logprobs", top);
}

json_t *rf_openai_logprobs(const rf_choice *choice, rf_token_range range)
{
    return rf_lazy_list_json((rf_lazy_list){rf_openai_scored_token, choice, range});
}
