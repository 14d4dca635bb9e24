#include "hub/client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/fetch.h"
#include "base/json.h"
#include "base/macros.h"

/* Tries in a row that bring nothing new, with a pause that doubles. A hub that has answered deserves more of them. */
enum { FIRST_TRIES = 3, LATER_TRIES = 7, FIRST_PAUSE_MS = 250, MAX_PAGES = 100 };
enum { PATIENCE_S = 30, HURRIED_S = 3 };

struct rf_hub_client {
    CURL *curl;
    struct curl_slist *headers;
    const char *repository;
    rf_path endpoint; /* without a final slash */
    bool is_hurried, has_answered;
    char problem[CURL_ERROR_SIZE];
};

/* One resource, over all the tries that it takes. */
typedef struct {
    rf_hub_client *client;
    rf_hub_sink *sink;
    void *context;
    uint64_t offset, end; /* `end` is UINT64_MAX where the size is unknown, and each try then starts over */
    const char *hash;     /* the pinned SHA-256, which the hub states too for a large file; or NULL */
    bool in_body, sink_failed, timed_out;
    bool gated, has_other_hash; /* said a response's headers */
    rf_path next_page;          /* its query, or empty */
    rf_error *err;
} transfer;

static long status_of(const rf_hub_client *client)
{
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    rf_str line = {bytes, size * count};
    if (line.n > 13 && strncasecmp(bytes, "x-error-code:", 13) == 0)
        t->gated = rf_str_is(rf_str_trim(rf_str_from(line, 13)), "GatedRepo");
    if (t->hash && line.n > 14 + strlen(t->hash) && strncasecmp(bytes, "x-linked-etag:", 14) == 0 &&
        (t->has_other_hash = rf_str_find(line, rf_cstr(t->hash), 0) == RF_NOT_FOUND))
        return 0; /* which spares gigabytes that could never pass */
    size_t end = rf_str_find(line, RF_STR(">; rel=\"next\""), 0);
    const char *start = end != RF_NOT_FOUND && strncasecmp(bytes, "link:", 5) == 0 ? memrchr(bytes, '?', end) : NULL;
    if (start) /* only the query, so that the next request goes to the same host */
        snprintf(t->next_page.text, sizeof t->next_page.text, "%.*s", (int)(bytes + end - start), start);
    return line.n;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    long status = status_of(t->client);
    if (status != 200 && status != 206)
        return 0;
    if (!t->in_body && status == 200)
        t->offset = 0;
    t->in_body = t->client->has_answered = true;
    rf_str piece = {bytes, RF_MIN(size * count, t->end - t->offset)};
    t->sink_failed = !t->sink(t->context, t->offset, piece, t->err);
    t->offset += piece.n;
    return t->sink_failed ? 0 : piece.n;
}

static void configure(rf_hub_client *client)
{
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "riffle/" RF_VERSION);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers); /* libcurl keeps Authorization to the first host */
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* or a timeout would still wait for a silent name server */
#endif
    rf_curl_trust(curl);
}

static bool set_up(rf_hub_client *client, rf_str token, rf_error *err)
{
    rf_str endpoint = rf_cstr(getenv("HF_ENDPOINT"));
    endpoint = endpoint.n ? endpoint : RF_STR("https://huggingface.co");
    if (!rf_str_starts(endpoint, "https://") && !rf_str_starts(endpoint, "http://"))
        return rf_fail(err, RF_ERR_INPUT, "HF_ENDPOINT must begin with https:// or http://; correct or unset it");
    endpoint.n -= rf_str_ends(endpoint, "/");
    if (!rf_path_format(&client->endpoint, err, "%.*s", RF_STR_ARG(endpoint)))
        return false;

    char header[512];
    snprintf(header, sizeof header, "Authorization: Bearer %.*s", RF_STR_ARG(token));
    header[strcspn(header, "\r\n")] = '\0';
    if (!(client->curl = curl_easy_init()) || (token.n && !(client->headers = curl_slist_append(NULL, header))))
        return rf_fail_memory(err);
    configure(client);
    return true;
}

rf_hub_client *rf_hub_client_new(const char *repository, rf_str token, bool hurry, rf_error *err)
{
    rf_hub_client *client = rf_alloc(1, sizeof *client, err);
    if (client && set_up(client, token, err)) {
        client->repository = repository;
        client->is_hurried = hurry;
        return client;
    }
    rf_hub_client_free(client);
    return NULL;
}

void rf_hub_client_free(rf_hub_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    free(client);
}

static bool fail_gated(const rf_hub_client *client, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "the repository is gated; accept its terms at %s/%s and set HF_TOKEN to your token",
                   client->endpoint.text, client->repository);
}

/* Fails with RF_ERR_BUSY where another try may do better. */
static bool explain(const transfer *t, CURLcode result)
{
    const rf_hub_client *client = t->client;
    const char *hub = client->endpoint.text, *problem = *client->problem ? client->problem : curl_easy_strerror(result);
    long status = status_of(client);
    if (t->gated)
        return fail_gated(client, t->err);
    if (t->has_other_hash)
        return rf_fail(t->err, RF_ERR_IO,
                       "%s has other bytes under this name than were pinned; to take those, name %s:QUANT", hub,
                       client->repository);
    if ((status == 401 || status == 403 || status == 404) && t->end != UINT64_MAX)
        return rf_fail(t->err, RF_ERR_IO,
                       "%s does not have it for you (HTTP %ld): it was withdrawn from %s, or a mirror lacks it; %s, or "
                       "choose another model",
                       hub, status, client->repository,
                       client->headers ? "check that HF_TOKEN is valid" : "set HF_TOKEN if it is private");
    if (status == 401 || status == 403 || status == 404)
        return rf_fail(t->err, RF_ERR_INPUT,
                       "not a file or folder here, and %s has no such repository for you (HTTP %ld); check the "
                       "spelling, and %s",
                       hub, status, client->headers ? "that HF_TOKEN is valid" : "set HF_TOKEN if it is private");
    if (status >= 400)
        return rf_fail(t->err, status >= 500 || status == 408 || status == 429 ? RF_ERR_BUSY : RF_ERR_IO,
                       "%s answered HTTP %ld; try again later", hub, status);
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return rf_fail(t->err, RF_ERR_IO, "cannot trust %s: %s; behind a proxy, set SSL_CERT_FILE to its certificates",
                       hub, problem);
    if (t->in_body)
        return rf_fail(t->err, RF_ERR_BUSY, "the transfer from %s keeps breaking off; run this again to resume", hub);
    return rf_fail(t->err, RF_ERR_BUSY, "cannot reach %s: %s; check the network and HTTPS_PROXY, or name a local file",
                   hub, result == CURLE_OK ? "it sent nothing" : problem);
}

static bool is_in_a_hurry(const rf_hub_client *client)
{
    return client->is_hurried && !client->has_answered;
}

static bool try_once(transfer *t, const char *url)
{
    CURL *curl = t->client->curl;
    bool sized = t->end != UINT64_MAX;
    long patience_s = is_in_a_hurry(t->client) ? HURRIED_S : PATIENCE_S;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", t->offset);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_RANGE, sized && t->offset ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, patience_s);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, patience_s);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    t->in_body = t->gated = false;
    t->client->problem[0] = '\0';
    CURLcode result = curl_easy_perform(curl);
    t->timed_out = result == CURLE_OPERATION_TIMEDOUT;
    if (t->sink_failed)
        return false;
    return (sized ? t->offset == t->end : result == CURLE_OK && t->in_body) || explain(t, result);
}

static bool perform(transfer *t, const char *url)
{
    uint64_t furthest = t->offset;
    for (int n_fruitless = 0; !try_once(t, url);) {
        n_fruitless = t->offset > furthest ? 0 : n_fruitless + 1;
        furthest = RF_MAX(furthest, t->offset);
        if (t->err->code != RF_ERR_BUSY || n_fruitless == (t->client->has_answered ? LATER_TRIES : FIRST_TRIES) ||
            (t->timed_out && is_in_a_hurry(t->client)))
            return false;
        if (n_fruitless)
            usleep((FIRST_PAUSE_MS << (n_fruitless - 1)) * 1000);
    }
    return true;
}

static bool append_to_buf(void *buf, uint64_t offset, rf_str bytes, rf_error *err)
{
    rf_buf_truncate(buf, offset);
    rf_buf_put(buf, bytes);
    return rf_buf_check(buf, err);
}

static bool fail_odd_reply(const rf_hub_client *client, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "%s did not answer as a Hugging Face hub does; check HF_ENDPOINT and any proxy",
                   client->endpoint.text);
}

/* `query` becomes that of the next page, or empty. On failure: NULL, with `err` set. */
static json_t *get_json(rf_hub_client *client, const char *kind, const char *revision, rf_path *query, rf_error *err)
{
    rf_path url;
    rf_buf body = {.max_bytes = 64 * RF_MIB};
    transfer t = {.client = client, .sink = append_to_buf, .context = &body, .end = UINT64_MAX, .err = err};
    json_t *reply = NULL;
    if (rf_path_format(&url, err, "%s/api/models/%s/%s/%s%s", client->endpoint.text, client->repository, kind, revision,
                       query->text) &&
        perform(&t, url.text) && !(reply = rf_json_parse(rf_buf_str(&body), err)))
        fail_odd_reply(client, err);
    *query = t.next_page;
    rf_buf_free(&body);
    return reply;
}

static bool add_page(rf_hub_client *client, rf_listing *listing, const json_t *page, rf_error *err)
{
    if (!rf_listing_add_page(listing, page, err))
        return err->code == RF_ERR_INPUT && fail_odd_reply(client, err);
    return !listing->is_gated || fail_gated(client, err);
}

bool rf_hub_list(rf_hub_client *client, rf_commit *commit, rf_listing *listing, rf_error *err)
{
    rf_path query = {""};
    json_t *reply = get_json(client, "revision", "main", &query, err);
    const char *sha = json_string_value(json_object_get(reply, "sha"));
    bool ok = reply && (rf_is_hash(sha, RF_COMMIT_DIGITS) || fail_odd_reply(client, err));
    if (ok)
        memcpy(commit->text, sha, sizeof commit->text);
    json_decref(reply);

    query = (rf_path){"?recursive=true&expand=false"};
    for (int page = 0; ok && *query.text && page < MAX_PAGES; page++) {
        reply = get_json(client, "tree", commit->text, &query, err);
        ok = reply && add_page(client, listing, reply, err);
        json_decref(reply);
    }
    return ok;
}

bool rf_hub_fetch(rf_hub_client *client, const rf_commit *commit, const rf_hub_file *file, uint64_t offset,
                  rf_hub_sink *sink, void *context, rf_error *err)
{
    rf_buf url = {0};
    rf_buf_printf(&url, "%s/%s/resolve/%s/", client->endpoint.text, client->repository, commit->text);
    for (const unsigned char *c = (const unsigned char *)file->path; *c; c++)
        rf_buf_printf(&url, isalnum(*c) || strchr("/-._", *c) ? "%c" : "%%%02X", *c);
    transfer t = {.client = client,
                  .sink = sink,
                  .context = context,
                  .offset = offset,
                  .end = file->n_bytes,
                  .hash = file->sha256,
                  .err = err};
    bool ok = rf_buf_check(&url, err) && (offset == file->n_bytes || perform(&t, url.p));
    rf_buf_free(&url);
    return ok;
}
