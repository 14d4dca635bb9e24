#include "hub/client.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "hub/response.h"
#include "hub/settings.h"
#include "net/fetch.h"
#include "os/clock.h"

/* How many tries in a row may bring no new bytes, before and after the hub first answers. The pause doubles each time.
 */
enum { FIRST_TRIES = 3, LATER_TRIES = 7, FIRST_PAUSE_MS = 250 };
enum { TIMEOUT_S = 30, SHORT_TIMEOUT_S = 3, MAX_WAIT_S = 300 /* the hub's rate limits last five minutes */ };
enum { MAX_PAGES = 100, MAX_PAGE_MIB = 16, MAX_PAGE_S = 120 };

struct rf_hub_client {
    rf_peer hub; /* the endpoint and the user's token */
    const char *repository;
    bool gives_up_early, has_answered;
};

/* A request for a file or a page of JSON, over all of its tries. */
typedef struct {
    rf_hub_client *client;
    const rf_hub_file *file; /* NULL for a page of JSON, which starts from the beginning at every try */
    uint64_t offset, end;    /* the bytes of the file that are still wanted */
    rf_hub_sink *sink;
    void *context;
    rf_error *err;

    /* The state of the latest try. */
    rf_fetch fetch;
    rf_hub_response response;
    bool in_body;
} hub_request;

/* Whether the hub announces a hash that differs from the catalog's. */
static bool has_wrong_hash(const hub_request *r)
{
    const char *stated = r->response.linked_etag;
    return r->file && r->file->sha256 && strlen(stated) >= strlen(r->file->sha256) && !strstr(stated, r->file->sha256);
}

/* Whether the response is not the requested part of the file. It may be a proxy's sign-in page, which must not replace
 * what has been downloaded so far. A server may ignore the range and send the whole file. */
static bool has_wrong_extent(const hub_request *r)
{
    const rf_hub_response *response = &r->response;
    int status = r->fetch.status;
    if (status == 206)
        return !r->in_body && response->range_start && response->range_start != r->offset;
    if (status == 200)
        return r->file && response->has_length && response->length != r->file->n_bytes;
    return r->file && status == 416;
}

/* Ends the transfer after the headers if they show that the body is of no use. */
static void on_header(void *context, rf_str line)
{
    hub_request *r = context;
    rf_hub_response_read(&r->response, line);
    bool is_last = !rf_str_trim(line).n;
    r->fetch.has_enough = has_wrong_hash(r) || (is_last && r->fetch.status >= 400);
}

static bool on_body(void *context, rf_str bytes, rf_error *err)
{
    hub_request *r = context;
    int status = r->fetch.status;
    if (!r->in_body) {
        if ((status != 200 && status != 206) || has_wrong_extent(r)) {
            r->fetch.has_enough = true;
            return true;
        }
        r->offset = status == 200 ? 0 : r->response.range_start;
        r->in_body = true;
        r->client->has_answered = true;
    }
    if (r->file)
        bytes.n = RF_MIN(bytes.n, r->end - r->offset);
    if (!r->sink(r->context, r->offset, bytes, err))
        return false;
    r->offset += bytes.n;
    r->fetch.has_enough = r->file && r->offset == r->end;
    return true;
}

rf_hub_client *rf_hub_client_new(const char *repository, bool gives_up_early, rf_error *err)
{
    rf_hub_client *client = rf_alloc(1, sizeof *client, err);
    if (!client || !rf_hub_peer(&client->hub, err)) {
        free(client);
        return NULL;
    }
    client->repository = repository;
    client->gives_up_early = gives_up_early;
    return client;
}

void rf_hub_client_free(rf_hub_client *client)
{
    free(client);
}

static bool fail_gated(const rf_hub_client *client, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "the repository is gated; accept its terms at %s/%s and set HF_TOKEN to your token",
                   client->hub.url, client->repository);
}

static bool fail_http_status(const hub_request *r, int status)
{
    const rf_hub_client *client = r->client;
    const rf_hub_response *response = &r->response;
    const char *hub = client->hub.url;
    const char *remedy = *client->hub.secret ? "check that HF_TOKEN is valid" : "set HF_TOKEN if it is private";
    char answer[sizeof response->message + 32];
    snprintf(answer, sizeof answer, "HTTP %d%s%s", status, *response->message ? ": " : "", response->message);
    bool is_denied = status == 401 || status == 403 || status == 404;

    if (strcmp(response->code, "GatedRepo") == 0)
        return fail_gated(client, r->err);
    if (strcmp(response->code, "EgressLimitReached") == 0)
        return rf_fail(r->err, RF_ERR_IO, "%s allows you no more downloads for now (%s); try again later", hub, answer);
    if (strcmp(response->code, "RevisionNotFound") == 0 && !r->file)
        return rf_fail(r->err, RF_ERR_INPUT, "the repository has no main branch; " RF_DOWNLOAD_IT_YOURSELF);
    if (is_denied && r->file)
        return rf_fail(r->err, RF_ERR_IO,
                       "%s does not serve this file (%s): it was withdrawn from %s, or a mirror lacks it; %s, or "
                       "choose another model",
                       hub, answer, client->repository, remedy);
    if (is_denied)
        return rf_fail(
            r->err, RF_ERR_INPUT,
            "not a file or folder here, and %s has no such repository that you may read (%s); check the spelling, "
            "and %s",
            hub, answer, remedy);
    if (status == 429)
        return rf_fail(r->err, RF_ERR_BUSY, "%s limits the rate of your requests (%s); try again in %" PRIu64 " s%s",
                       hub, answer, response->wait_s ? response->wait_s : MAX_WAIT_S,
                       *client->hub.secret ? "" : ", or set HF_TOKEN, which raises the limit");
    return rf_fail(r->err, status >= 500 || status == 408 ? RF_ERR_BUSY : RF_ERR_IO, "%s answered %s; try again later",
                   hub, answer);
}

/* Says why the latest try did not finish. The code is RF_ERR_BUSY if another try may succeed. */
static bool fail_try(const hub_request *r)
{
    const rf_fetch *fetch = &r->fetch;
    const char *hub = r->client->hub.url;
    if (has_wrong_hash(r))
        return rf_fail(r->err, RF_ERR_IO,
                       "%s has other bytes under this name than were pinned; to take those, name %s:QUANT", hub,
                       r->client->repository);
    if (has_wrong_extent(r))
        return rf_fail(
            r->err, fetch->range_end ? RF_ERR_UNSUPPORTED : RF_ERR_IO,
            "%s sent another size or part of the file than was requested; check any proxy or mirror, and retry", hub);
    if (fetch->status >= 400)
        return fail_http_status(r, fetch->status);
    if (fetch->failure == RF_FETCH_REDIRECT)
        return rf_fail(r->err, RF_ERR_IO,
                       "%s redirects where riffle will not follow: %s; check HF_ENDPOINT and any proxy", hub,
                       fetch->detail);
    if (fetch->failure == RF_FETCH_CERTIFICATE)
        return rf_fail(r->err, RF_ERR_IO, "cannot trust %s: %s; behind a proxy, set SSL_CERT_FILE to its certificates",
                       hub, fetch->detail);
    if (r->in_body)
        return rf_fail(r->err, RF_ERR_BUSY, "the transfer from %s keeps breaking off; run this again to resume", hub);
    return rf_fail(r->err, RF_ERR_BUSY, "cannot reach %s: %s; check the network and HTTPS_PROXY, or name a local file",
                   hub, fetch->failure ? fetch->detail : "it sent nothing");
}

static bool uses_short_timeout(const rf_hub_client *client)
{
    return client->gives_up_early && !client->has_answered;
}

static bool try_once(hub_request *r, const char *url)
{
    if (!r->file)
        r->offset = 0;
    r->response = (rf_hub_response){0};
    r->in_body = false;
    r->fetch = (rf_fetch){
        .idle_timeout_ms = 1e3 * (uses_short_timeout(r->client) ? SHORT_TIMEOUT_S : TIMEOUT_S),
        .download_url = url,
        .range_start = r->offset,
        .range_end = r->file && r->end < r->file->n_bytes ? r->end : 0,
        .max_ms = r->file ? 0 : 1e3 * MAX_PAGE_S,
        .on_header = on_header,
        .take = on_body,
        .context = r,
    };
    bool ok = rf_fetch_run(&r->client->hub, &r->fetch, r->err);
    rf_buf_free(&r->fetch.content);
    if (!ok && !r->fetch.failure) /* the sink failed, or memory ran out */
        return false;
    bool is_complete = r->file ? r->offset == r->end : ok && r->in_body;
    return is_complete || fail_try(r);
}

static bool should_retry(const hub_request *r, int n_without_progress, uint64_t wait_s)
{
    const rf_hub_client *client = r->client;
    if (r->err->code != RF_ERR_BUSY)
        return false;
    if (r->fetch.failure == RF_FETCH_TIMEOUT && uses_short_timeout(client))
        return false;
    if (wait_s > (client->gives_up_early ? SHORT_TIMEOUT_S : MAX_WAIT_S))
        return false;
    return n_without_progress < (client->has_answered ? LATER_TRIES : FIRST_TRIES);
}

static bool run_with_retries(hub_request *r, const char *url)
{
    uint64_t furthest = r->offset;
    int n_without_progress = 0;
    while (!try_once(r, url)) {
        n_without_progress = r->file && r->offset > furthest ? 0 : n_without_progress + 1;
        furthest = RF_MAX(furthest, r->offset);
        uint64_t wait_s = r->fetch.status >= 400 ? r->response.wait_s : 0;
        if (!should_retry(r, n_without_progress, wait_s))
            return false;
        if (wait_s) {
            rf_log("%s asks for a pause of %d s", r->client->hub.url, (int)wait_s);
            rf_sleep_ms((double)wait_s * 1000);
        }
        if (n_without_progress)
            rf_sleep_ms(FIRST_PAUSE_MS << (n_without_progress - 1));
    }
    return true;
}

static bool append_to_page(void *page, uint64_t offset, rf_str bytes, rf_error *err)
{
    rf_buf_truncate(page, offset);
    rf_buf_put(page, bytes);
    if (rf_buf_check(page, err))
        return true;
    if (err->code == RF_ERR_MEMORY)
        return false;
    return rf_fail(err, RF_ERR_UNSUPPORTED, "a page of its list of files is over %d MiB; " RF_DOWNLOAD_IT_YOURSELF,
                   MAX_PAGE_MIB);
}

static bool fail_not_a_hub(const rf_hub_client *client, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "%s did not answer as a Hugging Face hub does; check HF_ENDPOINT and any proxy",
                   client->hub.url);
}

/* Gets a page of the API, and replaces `query` with the next page's query, or an empty one. On failure: NULL. */
static json_t *get_json(rf_hub_client *client, const char *route, const char *revision, rf_path *query, rf_error *err)
{
    rf_path url;
    if (!rf_path_format(&url, err, "%s/api/models/%s/%s/%s%s", client->hub.url, client->repository, route, revision,
                        query->text))
        return NULL;
    rf_buf page = {.max_bytes = MAX_PAGE_MIB * RF_MIB};
    hub_request r = {.client = client, .sink = append_to_page, .context = &page, .err = err};
    json_t *reply = NULL;
    if (run_with_retries(&r, url.text)) {
        reply = rf_json_parse(rf_buf_str(&page), err);
        if (!reply && err->code != RF_ERR_MEMORY)
            fail_not_a_hub(client, err);
    }
    *query = r.response.next_page;
    rf_buf_free(&page);
    return reply;
}

static bool add_page(rf_hub_client *client, rf_listing *listing, const json_t *page, rf_error *err)
{
    if (rf_listing_add_page(listing, page, err))
        return !listing->is_gated || fail_gated(client, err);
    if (err->code == RF_ERR_INPUT)
        return fail_not_a_hub(client, err);
    return false;
}

static bool get_main_commit(rf_hub_client *client, rf_commit *commit, rf_error *err)
{
    json_t *reply = get_json(client, "revision", "main", &(rf_path){""}, err);
    if (!reply)
        return false;
    const char *sha = json_string_value(json_object_get(reply, "sha"));
    bool is_valid = rf_is_hash(sha, RF_COMMIT_DIGITS);
    if (is_valid)
        snprintf(commit->text, sizeof commit->text, "%s", sha);
    json_decref(reply);
    return is_valid || fail_not_a_hub(client, err);
}

bool rf_hub_list(rf_hub_client *client, rf_commit *commit, rf_listing *listing, rf_error *err)
{
    return get_main_commit(client, commit, err) && rf_hub_list_commit(client, commit, listing, err);
}

bool rf_hub_list_commit(rf_hub_client *client, const rf_commit *commit, rf_listing *listing, rf_error *err)
{
    bool ok = true;
    rf_path query = {"?recursive=true&expand=false"};
    for (int page = 0; ok && *query.text; page++) {
        if (page == MAX_PAGES)
            return rf_fail(err, RF_ERR_UNSUPPORTED,
                           "its list of files has more than %d pages; " RF_DOWNLOAD_IT_YOURSELF, MAX_PAGES);
        json_t *reply = get_json(client, "tree", commit->text, &query, err);
        ok = reply && add_page(client, listing, reply, err);
        json_decref(reply);
    }
    return ok;
}

bool rf_hub_fetch(rf_hub_client *client, const rf_commit *commit, const rf_hub_file *file, uint64_t start, uint64_t end,
                  rf_hub_sink *sink, void *context, rf_error *err)
{
    if (start == end)
        return true;
    rf_buf url = {0};
    rf_buf_printf(&url, "%s/%s/resolve/%s/", client->hub.url, client->repository, commit->text);
    for (const unsigned char *c = (const unsigned char *)file->path; *c; c++)
        rf_buf_printf(&url, isalnum(*c) || strchr("/-._", *c) ? "%c" : "%%%02X", *c);
    hub_request r = {client, file, start, end, sink, context, .err = err};
    bool ok = rf_buf_check(&url, err) && run_with_retries(&r, url.p);
    rf_buf_free(&url);
    return ok;
}
