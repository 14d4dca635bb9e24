#include "server/api/reply_memory.h"

#include "base/macros.h"
#include "engine/prefill_images.h"
#include "server/api/choice.h"
#include "server/parse/payload.h"

enum {
    TEXT_BYTES_PER_TOKEN = 4,
    PIXEL_BYTES_PER_TOKEN = 32 * 32 * 3,
    TEXT_COPIES = 3, /* in the choice, as a JSON value, and as output */

    /* An upstream's reply arrives as JSON text, and riffle does not know how long it may be. */
    RELAYED_BYTES_PER_LOGPROB = 256,
    RELAYED_DEFAULT_TOKENS = 4096,
};

static size_t relayed_bytes(const rf_request *request, const rf_reply_options *options)
{
    size_t n_tokens = request->max_tokens < 0 ? RELAYED_DEFAULT_TOKENS : request->max_tokens;
    size_t n_logprobs = RF_MIN(n_tokens * options->n_relayed_logprobs, RF_MAX_LOGPROBS);
    return options->streamed ? 0 : n_logprobs * RELAYED_BYTES_PER_LOGPROB;
}

static size_t local_bytes(const rf_call *call, const rf_request *request, const rf_reply_options *options)
{
    size_t n_choices = options->streamed ? 1 : options->n_choices; /* a stream frees each choice once it is sent */
    if (n_choices == 1 && request->top_logprobs < 0)
        return 0;
    size_t n_context = call->lease->n_context;
    size_t n_tokens = request->max_tokens < 0 ? n_context : RF_MIN((size_t)request->max_tokens, n_context);
    size_t text_bytes = n_choices * (n_tokens * TEXT_BYTES_PER_TOKEN + options->echo.n);
    size_t n_bytes = TEXT_COPIES * RF_MIN(text_bytes, RF_MAX_GATHERED_TEXT_MIB * RF_MIB);
    if (request->top_logprobs < 0)
        return n_bytes;

    if (request->prompt_logprobs) /* a prompt has at most one token for each byte of the body */
        n_tokens = RF_MIN(n_tokens + call->body_bytes, n_context);
    size_t n_per_token = 1 + request->top_logprobs;
    size_t n_scored = RF_MIN(n_choices * n_tokens, RF_MAX_LOGPROBS / n_per_token);
    return n_bytes + n_scored * (sizeof(rf_scored_token) + n_per_token * sizeof(rf_packed_logprob));
}

bool rf_reply_memory_reserve(const rf_call *call, const rf_request *request, const rf_reply_options *options,
                             rf_error *err)
{
    size_t n_bytes = call->lease->model ? local_bytes(call, request, options) : relayed_bytes(request, options);
    n_bytes += options->pdfs.text_bytes * RF_PROMPT_BYTES_PER_BYTE;
    if (call->lease->model && options->n_images)
        n_bytes += RF_MIN((size_t)rf_chat_image_tokens(&request->chat) * PIXEL_BYTES_PER_TOKEN, RF_DECODED_AHEAD_BYTES);
    return rf_exchange_reserve(call->exchange, RF_FOR_REPLY, n_bytes, err);
}
