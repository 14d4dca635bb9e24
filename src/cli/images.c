#include "cli/images.h"

#include "base/log.h"
#include "engine/vision_source.h"

bool rf_input_images_add(rf_input_images *images, rf_str file, const char *name, size_t offset, bool may_skip,
                         rf_error *err)
{
    rf_input_image added = {{.span = {offset, offset}}, .may_skip = may_skip};
    if (!rf_image_open(&added.image.image, file, name, err))
        return false;
    images->n_file_bytes += file.n;
    added.image.image.file = rf_arena_copy(&images->arena, file, err);
    added.name = rf_arena_copy(&images->arena, rf_cstr(name), err).p;
    return added.image.image.file.p && added.name && rf_array_push(&images->list, added, err);
}

bool rf_input_images_admit(rf_input_images *images, const rf_model *model, rf_error *err)
{
    rf_error cause;
    const rf_image_spec *spec = images->list.n ? rf_model_image_spec(model, &cause) : NULL;
    for (rf_input_image *item = images->list.items; item < RF_END(&images->list); item++) {
        item->image.spec = spec;
        if (spec)
            continue;
        bool is_blind = cause.code == RF_ERR_UNSUPPORTED;
        if (!item->may_skip || !is_blind)
            return rf_fail(err, cause.code, "%s is an image, but %.600s%s", item->name, cause.message,
                           is_blind ? "; an OCR program can extract the text" : "");
        rf_log("skipped, since this model cannot see images: %s", item->name);
    }
    if (!spec)
        rf_input_images_free(images);
    return true;
}

void rf_input_images_free(rf_input_images *images)
{
    free(images->list.items);
    rf_arena_free(&images->arena);
    *images = (rf_input_images){0};
}

static bool copy_image(rf_message_image *to, const rf_message_image *from, rf_arena *arena, rf_error *err)
{
    *to = *from;
    to->image.file = rf_arena_copy(arena, from->image.file, err);
    return to->image.file.p != NULL;
}

bool rf_message_take_images(rf_message *message, const rf_input_images *images, rf_arena *arena, rf_error *err)
{
    rf_message_image *copies = rf_arena_alloc(arena, images->list.n, sizeof *copies, err);
    for (size_t i = 0; copies && i < images->list.n; i++)
        if (!copy_image(&copies[i], &images->list.items[i].image, arena, err))
            return false;
    message->images = copies;
    message->n_images = (int)images->list.n;
    return copies != NULL;
}

bool rf_message_copy_images(rf_message *message, rf_arena *arena, rf_error *err)
{
    rf_message_image *copies = rf_arena_alloc(arena, message->n_images, sizeof *copies, err);
    for (int i = 0; copies && i < message->n_images; i++)
        if (!copy_image(&copies[i], &message->images[i], arena, err))
            return false;
    message->images = copies;
    return copies != NULL;
}
