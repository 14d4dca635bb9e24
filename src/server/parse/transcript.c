/* transcript.c: builds a request's messages piece by piece, since each API splits a conversation differently. */
#include "server/parse/attachment.h"
#include "server/parse/image_part.h"

static rf_message *current_message(rf_reader *reader)
{
    return reader->messages.n ? &reader->messages.items[reader->messages.n - 1] : NULL;
}

static bool current_role_is(rf_reader *reader, rf_role role)
{
    return reader->messages.n && current_message(reader)->role == role;
}

static void close_message(rf_reader *reader)
{
    rf_message *message = current_message(reader);
    if (!message)
        return;
    message->content = rf_reader_keep(reader, &reader->content);
    message->reasoning = rf_reader_keep(reader, &reader->reasoning);
    rf_tool_call *calls = rf_reader_alloc(reader, reader->calls.n, sizeof *calls);
    if (calls) {
        message->calls = memcpy(calls, reader->calls.items, reader->calls.n * sizeof *calls);
        message->n_calls = (int)reader->calls.n;
    }
    rf_message_image *images = rf_reader_alloc(reader, reader->images.n, sizeof *images);
    if (images) {
        message->images = memcpy(images, reader->images.items, reader->images.n * sizeof *images);
        message->n_images = (int)reader->images.n;
    }
    reader->calls.n = reader->images.n = 0;
}

static void add_message(rf_reader *reader, rf_role role, rf_str call_id)
{
    close_message(reader);
    rf_message message = {.role = role, .call_id = call_id};
    (void)rf_array_push(&reader->messages, message, reader->body.err);
}

void rf_transcript_begin(rf_reader *reader, rf_role role)
{
    if (role != RF_SYSTEM)
        reader->attachment_error.code = RF_OK; /* the attachment is no longer in the newest turn */
    if (role == RF_ASSISTANT)
        reader->options.n_left_out = 0;
    if (role == RF_SYSTEM && reader->messages.n == 1 && current_role_is(reader, RF_SYSTEM))
        reader->separator = "\n\n";
    else
        add_message(reader, role, RF_STR(""));
}

void rf_transcript_resume(rf_reader *reader, rf_role role)
{
    if (!current_role_is(reader, role))
        rf_transcript_begin(reader, role);
}

rf_role rf_transcript_role(rf_field role)
{
    static const rf_role roles[] = {RF_USER, RF_ASSISTANT, RF_SYSTEM, RF_SYSTEM, RF_TOOL, RF_TOOL};
    return roles[rf_field_word(role, "user, assistant, system, developer, tool, function", 0)];
}

/* Claude Code starts its system prompt with a line that changes on every request, which would defeat the cache. */
static rf_str without_billing_line(rf_str text)
{
    if (!rf_str_starts(text, "x-anthropic-billing-header:"))
        return text;
    size_t end = rf_str_find(text, RF_STR("\n"), 0);
    return rf_str_from(text, end == RF_NOT_FOUND ? text.n : end + 1);
}

static void add_text(rf_reader *reader, rf_str text)
{
    if (current_role_is(reader, RF_SYSTEM))
        text = without_billing_line(text);
    if (!text.n)
        return;
    rf_span *last_image = reader->images.n ? &reader->images.items[reader->images.n - 1].span : NULL;
    bool follows_image = last_image && last_image->start == reader->content.n;
    if (reader->content.n)
        rf_buf_puts(&reader->content, reader->separator ? reader->separator : "\n");
    if (follows_image && !reader->separator) /* the image itself separates the two texts */
        last_image->end = reader->content.n;
    rf_buf_put(&reader->content, text);
    reader->separator = NULL;
}

/* An unreadable attachment is replaced by a note for the model, unless the cause may pass: a note would then change the
 * history for one turn. rf_read_request decides whether one in the user's newest turn is an error as well. */
static void add_placeholder(rf_reader *reader, const char *note, const rf_error *problem)
{
    rf_error *destination = NULL;
    if (problem->code == RF_ERR_MEMORY || problem->code == RF_ERR_BUSY || problem->code == RF_ERR_IO)
        destination = reader->body.err;
    else if (current_role_is(reader, RF_USER))
        destination = &reader->attachment_error;
    if (destination && !destination->code)
        *destination = *problem;
    reader->options.n_left_out++;
    add_text(reader, rf_cstr(note));
}

static void add_text_or_placeholder(rf_reader *reader, rf_str text, const rf_error *problem)
{
    if (problem->code)
        add_placeholder(reader, "[An attachment was left out here: only text can be read.]", problem);
    else
        add_text(reader, text);
}

static void add_image(rf_reader *reader, rf_field part, rf_field data)
{
    rf_error problem = {0};
    rf_message_image image;
    part.err = data.err = &problem;
    if (reader->body.err->code)
        return;
    if (rf_image_part_read(reader, part, data, &image)) {
        image.span = (rf_span){reader->content.n, reader->content.n};
        (void)rf_array_push(&reader->images, image, reader->body.err);
    } else {
        add_placeholder(reader,
                        image.spec ? "[An image was left out here: it could not be read.]" : RF_UNSEEN_IMAGE_NOTE,
                        &problem);
    }
}

static void add_tool_reference(rf_reader *reader, rf_field part)
{
    rf_buf text = {0};
    rf_write_tool_reference(reader, &text, rf_field_text(rf_field_need(part, "tool_name")));
    if (rf_buf_check(&text, part.err))
        add_text(reader, rf_buf_str(&text));
    rf_buf_free(&text);
}

static void add_checked(rf_reader *reader, rf_field field, void (*check)(rf_field field))
{
    rf_str text = rf_field_text(field);
    rf_error problem = {0};
    field.err = &problem;
    if (!reader->request->is_relayed)
        check(field);
    add_text_or_placeholder(reader, text, &problem);
}

/* `data` is a file in base64. If it is absent, `part` is an attachment of a kind that riffle cannot read. */
static void add_attachment(rf_reader *reader, rf_field part, rf_str type, rf_field data)
{
    rf_buf text = {0};
    rf_error problem = {0};
    part.err = data.err = &problem;
    if (reader->body.err->code)
        return;
    if (rf_is_base64_image(data)) {
        add_image(reader, part, data);
        return;
    }
    if (data.value) {
        rf_pdf_warning warning = rf_attachment_decode(&text, data, &reader->options.pdfs);
        if (*warning.text)
            reader->options.note = "some of a PDF had no text that could be read";
    } else {
        rf_field_fail(part, RF_ERR_UNSUPPORTED,
                      "has the type '%.40s', but riffle reads only text and images that are in the request, not audio, "
                      "video, links or stored files; send it as text",
                      type.p);
    }
    add_text_or_placeholder(reader, rf_buf_str(&text), &problem);
    rf_buf_free(&text);
}

/* Anthropic's `document` block. */
static void add_document(rf_reader *reader, rf_field part)
{
    rf_field source = rf_field_get(part, "source"), form = rf_field_get(source, "type");
    add_text(reader, rf_field_text(rf_field_get(part, "title")));
    add_text(reader, rf_field_text(rf_field_get(part, "context")));
    if (rf_field_is(form, "text"))
        add_checked(reader, rf_field_get(source, "data"), rf_attachment_check);
    else if (rf_field_is(form, "content"))
        rf_transcript_content(reader, rf_field_get(source, "content"));
    else
        add_attachment(reader, part, RF_STR("document"), rf_field_get(source, "data"));
}

/* OpenAI's file part. The chat API wraps its fields in an object. */
static void add_file(rf_reader *reader, rf_field part, rf_str type)
{
    rf_field inner = rf_field_get(part, "file"), file = json_is_object(inner.value) ? inner : part;
    add_text(reader, rf_json_str(rf_field_get(file, "filename").value));
    add_attachment(reader, part, type, rf_field_get(file, "file_data"));
}

void rf_transcript_part(rf_reader *reader, rf_field part)
{
    if (json_is_string(part.value) || !part.value) {
        add_checked(reader, part, rf_attachment_check_pasted);
        return;
    }
    if (rf_content_is_image(part.value)) {
        add_image(reader, part, rf_image_part_data(part));
        return;
    }
    if (reader->request->is_relayed && !rf_content_is_text(part.value))
        return;
    rf_str type = rf_field_text(rf_field_get(part, "type"));
    if (rf_content_is_text(part.value)) {
        add_checked(reader, type.p ? rf_field_get(part, "text") : rf_field_need(part, "text"),
                    rf_attachment_check_pasted);
    } else if (rf_str_is(type, "refusal")) {
        add_text(reader, rf_field_text(rf_field_get(part, "refusal")));
    } else if (rf_str_is(type, "thinking") || rf_str_is(type, "reasoning")) {
        rf_transcript_reasoning(reader, rf_json_str(rf_field_either(part, "thinking", "text").value));
    } else if (rf_str_is(type, "search_result")) {
        add_text(reader, rf_field_text(rf_field_get(part, "title")));
        rf_transcript_content(reader, rf_field_get(part, "content"));
    } else if (rf_str_is(type, "document")) {
        add_document(reader, part);
    } else if (rf_str_is(type, "file") || rf_str_is(type, "input_file")) {
        add_file(reader, part, type);
    } else if (rf_str_is(type, "tool_reference")) {
        add_tool_reference(reader, part);
    } else if (rf_str_is(type, "encrypted_content")) { /* riffle encrypts nothing, so its model wrote this as text */
        add_text(reader, rf_field_text(rf_field_get(part, "encrypted_content")));
    } else if (!current_role_is(reader, RF_ASSISTANT)) { /* in an assistant's turn it is another server's metadata */
        add_attachment(reader, part, type, (rf_field){0});
    }
}

void rf_transcript_content(rf_reader *reader, rf_field content)
{
    if (json_is_array(content.value)) {
        for (size_t i = 0; i < rf_field_count(content); i++)
            rf_transcript_part(reader, rf_field_at(content, i));
    } else if (!content.value || json_is_string(content.value) || json_is_object(content.value)) {
        rf_transcript_part(reader, content);
    } else {
        rf_field_fail(content, RF_ERR_INPUT, "must be a string or a list of parts");
    }
}

void rf_transcript_agent_message(rf_reader *reader, rf_field item)
{
    rf_transcript_begin(reader, RF_USER);
    rf_buf_printf(&reader->content, "[A message from the agent %.*s to %.*s]",
                  RF_STR_ARG(rf_field_text(rf_field_get(item, "author"))),
                  RF_STR_ARG(rf_field_text(rf_field_get(item, "recipient"))));
    rf_transcript_content(reader, rf_field_get(item, "content"));
}

void rf_transcript_reasoning(rf_reader *reader, rf_str text)
{
    if (text.n && reader->reasoning.n)
        rf_buf_putc(&reader->reasoning, '\n');
    rf_buf_put(&reader->reasoning, text);
}

void rf_transcript_system(rf_reader *reader, rf_field content)
{
    if (!content.value)
        return;
    rf_transcript_begin(reader, RF_SYSTEM);
    rf_transcript_content(reader, content);
    if (!reader->content.n && !reader->images.n && !reader->body.err->code)
        reader->messages.n--;
}

void rf_transcript_result(rf_reader *reader, rf_field call_id, rf_field content)
{
    reader->attachment_error.code = RF_OK;
    add_message(reader, RF_TOOL, rf_json_str(call_id.value));
    if (rf_is_content(content.value))
        rf_transcript_content(reader, content);
    else
        rf_json_dump(&reader->content, content.value);
}

void rf_transcript_call(rf_reader *reader, rf_field id, rf_field call, rf_field arguments, bool custom)
{
    rf_str given = rf_json_str(arguments.value);
    rf_buf text = {0};
    if (custom)
        rf_json_dump(&text, rf_reader_hold(reader, rf_custom_arguments(given)));
    else if (arguments.value && !given.p)
        rf_json_dump(&text, arguments.value);
    else
        rf_buf_put(&text, rf_str_trim(given).n ? given : RF_STR("{}"));

    rf_str tool_namespace = rf_field_text(rf_field_get(call, "namespace"));
    rf_tool_call entry = {.id = rf_json_str(id.value),
                          .name = rf_tool_name(reader, tool_namespace, rf_field_text(rf_field_get(call, "name"))),
                          .arguments = rf_reader_keep(reader, &text)};
    rf_transcript_resume(reader, RF_ASSISTANT);
    (void)rf_array_push(&reader->calls, entry, reader->body.err);
}

void rf_transcript_end(rf_reader *reader, rf_field source, bool continue_last)
{
    rf_chat *chat = &reader->request->chat;
    chat->continue_last = continue_last && current_role_is(reader, RF_ASSISTANT) && !reader->calls.n;
    close_message(reader);
    if (!reader->messages.n)
        rf_field_fail(source, RF_ERR_INPUT, "is empty; send at least one message");

    rf_message *messages = rf_reader_alloc(reader, reader->messages.n, sizeof *messages);
    if (messages) {
        chat->messages = memcpy(messages, reader->messages.items, reader->messages.n * sizeof *messages);
        chat->n_messages = (int)reader->messages.n;
    }
    reader->request->input = RF_INPUT_CHAT;
}
