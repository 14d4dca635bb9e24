#include "upstream/forward.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/macros.h"
#include "upstream/errors.h"

static void on_header(void *context, rf_str line)
{
    rf_forwarded *request = context;
    rf_str type = rf_header_value(line, "content-type");
    if (type.n)
        snprintf(request->reply_type, sizeof request->reply_type, "%.*s", RF_STR_ARG(type));
}

static bool on_bytes(void *context, rf_str bytes, rf_error *err)
{
    rf_forwarded *request = context;
    if (request->reply.n + bytes.n > RF_MAX_FORWARDED_REPLY_MIB * RF_MIB)
        return rf_fail_gateway(err, "the upstream's reply is over the limit of %d MiB; ask for less",
                               RF_MAX_FORWARDED_REPLY_MIB);
    rf_buf_put(&request->reply, bytes);
    return rf_buf_check(&request->reply, err);
}

static bool is_wanted(void *context)
{
    const rf_forwarded *request = context;
    return request->wanted(request->context);
}

static bool send_to(rf_replicas *replicas, int index, rf_forwarded *request, rf_error *err)
{
    const rf_peer *peer = rf_replicas_get(replicas, index, 0).peer;
    rf_fetch fetch = {
        request->route,         request->body,    request->idle_timeout_s * 1e3, .content_type = request->content_type,
        .on_header = on_header, .take = on_bytes, .wanted = is_wanted,           .context = request};
    rf_buf_truncate(&request->reply, 0);
    snprintf(request->reply_type, sizeof request->reply_type, "application/octet-stream");
    bool ok = rf_fetch_run(peer, &fetch, err);
    if (ok && !rf_fetch_succeeded(&fetch))
        ok = rf_upstream_error_of_response(peer, &fetch, err);
    else if (!ok && fetch.failure)
        rf_replicas_fail(replicas, index, err);
    rf_buf_free(&fetch.content);
    return ok;
}

bool rf_upstream_forward(rf_replicas *replicas, rf_forwarded *request, rf_error *err)
{
    int order[RF_MAX_REPLICAS];
    int n_replicas = rf_replicas_route(replicas, XXH3_64bits(request->body.p, request->body.n), order);
    for (int i = 0; i < n_replicas; i++) {
        if (send_to(replicas, order[i], request, err))
            return true;
        if (err->http.status != 429 && err->http.status < 500)
            break;
    }
    return false;
}
