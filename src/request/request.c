#include "request/request.h"

#include "os/clock.h"

rf_request *rf_request_new(rf_error *err)
{
    rf_request *request = rf_alloc(1, sizeof *request, err);
    if (!request)
        return NULL;
    *request = (rf_request){
        .held = json_array(),
        .arrived_ms = rf_now_ms(),
        .max_tokens = -1,
        .max_reasoning = -1,
        .sampling = RF_SAMPLING_UNSET,
        .top_logprobs = -1,
    };
    if (request->held)
        return request;
    free(request);
    (void)rf_fail_memory(err);
    return NULL;
}

void rf_request_free(rf_request *request)
{
    /* The owner and each child release the request once, and the last of them frees it. */
    while (request && atomic_fetch_sub(&request->n_children, 1) == 0) {
        rf_request *parent = request->parent;
        json_decref(request->held);
        rf_arena_free(&request->arena);
        free(request);
        request = parent;
    }
}

void rf_request_set_parent(rf_request *request, const rf_request *parent)
{
    request->parent = (rf_request *)parent;
    request->parent->n_children++;
    request->arrived_ms = parent->arrived_ms;
    request->tenant = parent->tenant;
}

rf_request *rf_request_copy(const rf_request *parent, rf_error *err)
{
    rf_request *request = rf_request_new(err);
    if (!request)
        return NULL;
    size_t start = offsetof(rf_request, arrived_ms); /* the fields before it say who owns what */
    memcpy((char *)request + start, (const char *)parent + start, sizeof *request - start);
    rf_request_set_parent(request, parent);
    return request;
}

bool rf_is_content(const json_t *content)
{
    const json_t *first = json_array_get(content, 0);
    if (json_is_array(content))
        return !first || json_is_string(json_object_get(first, "type"));
    return !content || json_is_string(content);
}

bool rf_content_is_text(const json_t *part)
{
    rf_str type = rf_json_str(json_object_get(part, "type"));
    return !type.p || rf_str_is(type, "text") || rf_str_is(type, "input_text") || rf_str_is(type, "output_text");
}

bool rf_content_is_image(const json_t *part)
{
    rf_str type = rf_json_str(json_object_get(part, "type"));
    return rf_str_is(type, "image") || rf_str_is(type, "image_url") || rf_str_is(type, "input_image") ||
           rf_str_is(type, "computer_screenshot");
}
