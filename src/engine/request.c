#include "engine/request.h"

#include "base/clock.h"

rf_request *rf_request_new(rf_error *err)
{
    rf_request *request = rf_alloc(1, sizeof *request, err);
    if (!request)
        return NULL;
    *request = (rf_request){
        .held = json_array(),
        .arrived_ms = rf_now_ms(),
        .max_tokens = -1,
        .sampling = {.temperature = 1, .top_p = 1, .repeat_penalty = 1, .repeat_window = 64},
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
    if (!request)
        return;
    json_decref(request->held);
    rf_arena_free(&request->arena);
    free(request);
}
