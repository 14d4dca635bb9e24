/* file_text.c: the text of a file that was dropped on the dashboard, decoded as any other attachment is. For an image
 * it gives the media type and the size instead. */
#include "server/parse/attachment.h"
#include "server/parse/image_part.h"
#include "server/respond.h"
#include "server/routes.h"

static bool describe_image(const rf_call *call, rf_field file)
{
    rf_arena arena = {0};
    rf_image image;
    bool ok = rf_image_part_open(&image, file, file, &arena);
    if (ok)
        rf_respond(call->exchange, json_pack("{s:s, s:i, s:i}", "type", rf_image_media_type(&image), "width",
                                             image.width, "height", image.height));
    rf_arena_free(&arena);
    return ok;
}

bool rf_route_file_text(const rf_call *call, rf_error *err)
{
    rf_buf text = {0};
    rf_field file = rf_field_need(rf_field_root(call->body, err), "file");
    if (rf_is_base64_image(file))
        return describe_image(call, file);
    rf_pdf_warning warning = rf_attachment_decode(&text, file, &(rf_pdf_usage){0});
    if (!err->code)
        rf_respond(call->exchange,
                   json_pack("{s:o, s:s}", "text", rf_json_string(rf_buf_str(&text)), "warning", warning.text));
    rf_buf_free(&text);
    return !err->code;
}
