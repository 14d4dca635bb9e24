#include "server/parse/ollama_context.h"

#include <stdint.h>

#include "base/macros.h"

enum {
    BYTES_PER_INTEGER = 3, /* so that it fits a signed 32-bit type */
    MAX_MIB = 1,           /* as integers that is 3 MB, and Ollama's own client reads no line over 8 MB */
};

static json_t *text_message(json_t *role, json_t *content)
{
    return json_pack("{s:O, s:O}", "role", role, "content", content);
}

static json_t *integers_of(rf_str text)
{
    json_t *integers = json_array();
    for (size_t start = 0; start < text.n; start += BYTES_PER_INTEGER) {
        json_int_t packed = 0;
        for (size_t i = start; i < start + BYTES_PER_INTEGER; i++)
            packed = packed << 8 | (i < text.n ? (unsigned char)text.p[i] : ' ');
        integers = rf_json_push(integers, json_integer(packed));
    }
    return integers;
}

json_t *rf_ollama_context_json(const json_t *messages, json_t *reply)
{
    json_t *texts = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *content = json_object_get(message, "content");
        if (json_is_array(content)) /* images, and then the text */
            content = json_array_get(content, json_array_size(content) - 1);
        texts = rf_json_push(texts, text_message(json_object_get(message, "role"), content));
    }
    texts = rf_json_push(texts, json_pack("{s:s, s:o}", "role", "assistant", "content", reply));
    if (!texts)
        return NULL;

    rf_buf text = {0};
    rf_json_dump(&text, texts);
    json_decref(texts);
    json_t *context = NULL;
    if (!text.failure)
        context = text.n <= MAX_MIB * RF_MIB ? integers_of(rf_buf_str(&text)) : json_pack("[i]", 0);
    rf_buf_free(&text);
    return context;
}

/* NULL if the integers do not spell JSON. */
static json_t *unpack(rf_field context)
{
    rf_buf text = {.max_bytes = MAX_MIB * RF_MIB + BYTES_PER_INTEGER};
    for (size_t i = 0; i < json_array_size(context.value); i++) {
        uint64_t packed = (uint64_t)json_integer_value(json_array_get(context.value, i));
        for (int byte = BYTES_PER_INTEGER - 1; byte >= 0; byte--)
            rf_buf_putc(&text, (char)(packed >> 8 * byte));
    }
    rf_error problem = {.code = text.failure};
    json_t *value = text.failure ? NULL : rf_json_parse(rf_buf_str(&text), &problem);
    rf_buf_free(&text);
    if (!value && problem.code == RF_ERR_MEMORY)
        (void)rf_fail_memory(context.err);
    return value;
}

json_t *rf_ollama_context_read(rf_field context)
{
    json_t *messages = json_array();
    if (!rf_field_count(context))
        return messages;
    json_t *given = unpack(context);
    bool is_valid = json_array_size(given) > 0;
    for (size_t i = 0; is_valid && i < json_array_size(given); i++) {
        json_t *role = json_object_get(json_array_get(given, i), "role");
        json_t *content = json_object_get(json_array_get(given, i), "content");
        is_valid = json_is_string(role) && json_is_string(content);
        if (is_valid)
            messages = rf_json_push(messages, text_message(role, content));
    }
    json_decref(given);
    if (!is_valid)
        rf_field_fail(context, RF_ERR_INPUT,
                      "is not from riffle, or stands for over %d MiB of text; send the conversation to /api/chat",
                      MAX_MIB);
    return messages;
}
