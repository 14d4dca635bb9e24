#include "upstream/isolation.h"

#include <inttypes.h>

#include "upstream/json_fields.h"

/* An upstream of unknown kind may well honour the client's salt. */
bool rf_isolation_shares_cache(const rf_isolation *isolation)
{
    if (isolation->kind == RF_UPSTREAM_VLLM)
        return false;
    return isolation->n_keys > 1 || (isolation->has_salt && isolation->kind != RF_UPSTREAM_UNKNOWN);
}

/* Other upstreams may refuse the field, so they get it only in place of the client's, which could name another tenant.
 */
json_t *rf_isolation_add_salt(const rf_isolation *isolation, json_t *body)
{
    bool takes_salt = isolation->kind == RF_UPSTREAM_VLLM || isolation->has_salt;
    if (!takes_salt || !isolation->n_keys || rf_tenant_is_default(isolation->tenant))
        return body;
    return rf_json_with(body, "cache_salt", json_string(rf_tenant_cache_salt(isolation->tenant).text));
}

/* The tag is an HTML comment, which models take for no part of the text. A system message of its own would displace the
 * template's default one. */
static json_t *tagged_content(json_t *content, rf_tenant tenant)
{
    rf_buf text = {0};
    rf_buf_printf(&text, "<!-- %012" PRIx64 " -->\n", rf_tenant_hash(tenant, 0) >> 16);
    rf_buf_put(&text, rf_json_str(content));
    json_t *tagged = text.failure ? NULL : rf_json_string(rf_buf_str(&text));
    rf_buf_free(&text);
    if (!json_is_array(content) && !json_is_object(content))
        return tagged;
    json_t *parts = json_pack("[{s:s, s:o}]", "type", "text", "text", tagged);
    if (json_is_object(content))
        return rf_json_push(parts, json_incref(content));
    for (size_t i = 0; i < json_array_size(content); i++)
        parts = rf_json_push(parts, json_incref(json_array_get(content, i)));
    return parts;
}

static json_t *tagged_messages(const json_t *messages, rf_tenant tenant)
{
    json_t *first = json_array_get(messages, 0);
    first = rf_json_with(rf_shallow_copy(first), "content", tagged_content(json_object_get(first, "content"), tenant));
    json_t *tagged = rf_json_push(json_array(), first);
    for (size_t i = 1; i < json_array_size(messages); i++)
        tagged = rf_json_push(tagged, json_incref(json_array_get(messages, i)));
    return tagged;
}

json_t *rf_isolation_apply(const rf_isolation *isolation, json_t *body, bool is_chat)
{
    body = rf_isolation_add_salt(isolation, body);
    if (!rf_isolation_shares_cache(isolation))
        return body;
    if (is_chat)
        body = rf_json_with(body, "messages", tagged_messages(json_object_get(body, "messages"), isolation->tenant));
    if (isolation->kind != RF_UPSTREAM_LLAMA_SERVER)
        return body;
    /* n_cache_reuse would let it match text after a difference. */
    return is_chat ? rf_json_with(body, "n_cache_reuse", json_integer(0))
                   : rf_json_with(body, "cache_prompt", json_false());
}

void rf_isolation_hide_hits(const rf_isolation *isolation, json_t *object)
{
    if (!rf_isolation_shares_cache(isolation))
        return;
    json_t *usage = json_object_get(object, "usage");
    json_object_del(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    json_object_del(usage, "prompt_cache_hit_tokens");
    json_object_del(usage, "prompt_cache_miss_tokens");
    json_object_del(object, "timings");
    json_object_del(object, "prompt_progress");
    json_object_del(object, "__verbose");
}
