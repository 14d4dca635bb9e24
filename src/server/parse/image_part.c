#include "server/parse/image_part.h"

#include "base/macros.h"
#include "engine/vision_source.h"
#include "server/parse/attachment.h"

rf_field rf_image_part_data(rf_field part)
{
    rf_field data = rf_field_either(part, "image_url", "source");
    if (!data.value)
        data = rf_field_either(part, "data", "image");
    return json_is_object(data.value) ? rf_field_either(data, "data", "url") : data;
}

bool rf_is_base64_image(rf_field data)
{
    enum { HEAD_DIGITS = 24 };
    char head[HEAD_DIGITS];
    rf_str base64 = rf_base64_of(rf_json_str(data.value));
    int n_bytes = rf_base64_decode(head, rf_str_slice(base64, 0, RF_MIN(base64.n, HEAD_DIGITS)), &(rf_error){0});
    return n_bytes > 0 && rf_is_image((rf_str){head, n_bytes});
}

bool rf_image_part_open(rf_image *image, rf_field part, rf_field data, rf_arena *arena)
{
    rf_str base64 = rf_base64_of(rf_json_str(data.value));
    if (!base64.n || memchr(base64.p, ':', base64.n)) {
        rf_field_fail(part, RF_ERR_UNSUPPORTED,
                      "is an image that is not in the request, and riffle opens no link, path or stored file; send the "
                      "file's bytes in base64, as in data:image/png;base64,...");
        return false;
    }
    char *bytes = rf_arena_alloc(arena, base64.n / 4 * 3 + 3, 1, part.err);
    int n_bytes = bytes ? rf_base64_decode(bytes, base64, part.err) : -1;
    if (n_bytes >= 0)
        return rf_image_open(image, (rf_str){bytes, n_bytes}, rf_field_label_of(part).text, part.err);
    rf_field_fail(part, RF_ERR_INPUT,
                  "is an image that is not in base64 with padding; send the file's bytes so, not its name");
    return false;
}

bool rf_image_part_read(rf_reader *reader, rf_field part, rf_field data, rf_message_image *image)
{
    rf_error cause;
    *image = (rf_message_image){.spec = rf_model_image_spec(reader->lease->model, &cause)};
    if (!image->spec) {
        rf_field_fail(part, cause.code, "is an image, but %s", cause.message);
        return false;
    }
    if (reader->options.n_images == RF_MAX_REQUEST_IMAGES) {
        rf_field_fail(part, RF_ERR_INPUT, "is one image too many; send at most %d", RF_MAX_REQUEST_IMAGES);
        return false;
    }
    bool ok = rf_image_part_open(&image->image, part, data, &reader->request->arena);
    if (!ok && !reader->request->is_relayed)
        return false;
    reader->options.n_images++;
    return true; /* what riffle cannot read of a relayed request is for the upstream to judge */
}
