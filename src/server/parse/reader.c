#include "server/parse/reader.h"

void *rf_reader_alloc(rf_reader *reader, size_t count, size_t item_bytes)
{
    return count ? rf_arena_alloc(&reader->request->arena, count, item_bytes, reader->body.err) : NULL;
}

json_t *rf_reader_hold(rf_reader *reader, json_t *value)
{
    if (json_array_append_new(reader->request->held, value) == 0)
        return value;
    (void)rf_fail_memory(reader->body.err);
    return NULL;
}

rf_str rf_reader_keep(rf_reader *reader, rf_buf *text)
{
    rf_str copy = {0};
    if (rf_buf_check(text, reader->body.err) && text->n)
        copy = rf_arena_copy(&reader->request->arena, rf_buf_str(text), reader->body.err);
    rf_buf_free(text);
    return copy.p ? copy : RF_STR("");
}

rf_request *rf_read_request(void (*read)(rf_reader *reader), json_t *body, const rf_lease *lease, int choice,
                            rf_reply_options *options, rf_error *err)
{
    rf_reader reader = {.body = rf_field_root(body, err),
                        .lease = lease,
                        .tokenizer = lease->tokenizer,
                        .choice = choice,
                        .options = {.n_choices = 1}};
    reader.request = rf_request_new(err);
    if (!reader.request)
        return NULL;
    /* Only the top level is copied, so that defaults can be added. Other threads share the rest: never modify it. */
    reader.body.value = rf_reader_hold(&reader, rf_json_merge(json_object(), json_incref(body)));
    if (reader.body.value) {
        rf_read_defaults(&reader, lease->defaults);
        read(&reader);
    }
    /* The user should learn that an attachment was not read. But agents merge later messages into a turn that was
     * refused, so that they could never go on. Their model is told instead. */
    if (reader.attachment_error.code && !reader.request->chat.tools && !err->code)
        *err = reader.attachment_error;

    free(reader.messages.items);
    free(reader.calls.items);
    free(reader.images.items);
    rf_buf_free(&reader.content);
    rf_buf_free(&reader.reasoning);
    json_decref(options->tools);
    *options = reader.options;
    if (!err->code)
        return reader.request;
    rf_request_free(reader.request);
    return NULL;
}
