/* reply_xml.c: turns XML parameters into JSON arguments. Strings are written without quotes, so the tool's schema
 * decides each value's type. */
#include "chat/json_text.h"
#include "chat/reply_internal.h"
#include "chat/schema.h"

void rf_reply_begin_xml_call(rf_reply *r, rf_str name)
{
    rf_reply_begin_call(r, name, RF_PARSE_XML_PARAMETERS);
    rf_buf_truncate(&r->xml_keys, 0);
    r->n_xml_members = 0;
    rf_buf_putc(rf_reply_arguments(r), '{');
}

void rf_reply_end_xml_call(rf_reply *r)
{
    rf_buf_putc(rf_reply_arguments(r), '}');
    rf_reply_end_call(r, RF_PARSE_AFTER_ARGUMENTS);
}

bool rf_reply_lacks_xml_key(const rf_reply *r, rf_str key)
{
    if (r->xml_keys.failure || !rf_schema_declares(r->parameters, key))
        return false;
    for (size_t at = 0; at < r->xml_keys.n; at += strlen(r->xml_keys.p + at) + 1)
        if (rf_str_is(key, r->xml_keys.p + at))
            return false;
    return true;
}

void rf_reply_begin_xml_value(rf_reply *r, rf_str key)
{
    r->xml_value = (rf_xml_value){
        .pending = r->xml_value.pending,
        .types = rf_schema_property_types(r->parameters, key),
        .key_start = r->xml_keys.n,
    };
    rf_buf_put(&r->xml_keys, key);
    rf_buf_putc(&r->xml_keys, '\0');
    r->state = RF_PARSE_XML_VALUE;
}

static rf_str current_key(const rf_reply *r)
{
    if (r->xml_keys.failure)
        return RF_STR("");
    return rf_str_slice(rf_buf_str(&r->xml_keys), r->xml_value.key_start, r->xml_keys.n - 1);
}

/* A key is output only with the start of its value, which may be left out. */
static void put_key(rf_reply *r)
{
    if (r->n_xml_members++)
        rf_buf_puts(rf_reply_arguments(r), ", ");
    rf_json_quote(rf_reply_arguments(r), current_key(r));
    rf_buf_puts(rf_reply_arguments(r), ": ");
}

void rf_reply_stream_xml_string(rf_reply *r)
{
    rf_xml_value *value = &r->xml_value;
    if (!value->is_streaming) {
        put_key(r);
        rf_buf_putc(rf_reply_arguments(r), '"');
    }
    value->is_streaming = true;
    rf_json_escape(rf_reply_arguments(r), rf_buf_str(&value->pending));
    rf_buf_truncate(&value->pending, 0);
}

/* A value is streamed as soon as it can only be a string. */
void rf_reply_put_xml_value(rf_reply *r, rf_str character)
{
    rf_xml_value *value = &r->xml_value;
    rf_buf_put(&value->pending, character);
    rf_str text = rf_buf_str(&value->pending);
    bool is_container = (rf_str_starts(text, "[") && value->types & RF_JSON_ARRAY) ||
                        (rf_str_starts(text, "{") && value->types & RF_JSON_OBJECT);
    if (r->is_constrained && is_container)
        rf_json_nesting_feed(&value->json, character.p[0]);

    bool is_too_long_for_null = value->types == (RF_JSON_STRING | RF_JSON_NULL) && text.n > strlen("null");
    if (value->is_streaming || value->types == RF_JSON_STRING || is_too_long_for_null)
        rf_reply_stream_xml_string(r);
}

/* Some templates show past lists and objects as Python prints them, and models imitate that. */
static void translate_python(rf_reply *r)
{
    rf_buf *pending = &r->xml_value.pending;
    rf_str text = rf_str_trim(rf_buf_str(pending));
    if (r->xml_value.types & RF_JSON_STRING || rf_json_type_in(&text, &r->failure))
        return;
    rf_buf json = {0};
    if (rf_json_from_python(&json, text)) {
        rf_buf_truncate(pending, 0);
        rf_buf_put(pending, rf_buf_str(&json));
    }
    if (json.failure)
        r->failure = json.failure;
    rf_buf_free(&json);
}

/* A value that parses as JSON is that JSON, unless the schema allows a string and not the parsed type, or has this very
 * string in an enum. */
void rf_reply_end_xml_value(rf_reply *r)
{
    rf_xml_value *value = &r->xml_value;
    translate_python(r);
    rf_str text = rf_buf_str(&value->pending);
    rf_str json = rf_str_trim(text);
    unsigned type = value->is_streaming ? 0 : rf_json_type_in(&json, &r->failure);
    if (value->types & RF_JSON_STRING)
        type &= value->types & ~RF_JSON_STRING;
    if (!type || rf_schema_property_lists(r->parameters, current_key(r), text)) {
        rf_reply_stream_xml_string(r);
        rf_buf_putc(rf_reply_arguments(r), '"');
    } else if (type != RF_JSON_NULL || !rf_schema_wants_absent_for_null(r->parameters, current_key(r))) {
        put_key(r);
        rf_buf_put(rf_reply_arguments(r), json);
    }
    rf_buf_truncate(&value->pending, 0);
    r->state = RF_PARSE_XML_PARAMETERS;
}
