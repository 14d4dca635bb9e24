#include "server/auth.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "base/macros.h"
#include "os/socket.h"

/* API keys */

/* The index of the first key that equals `offered`, or -1. Digests are compared, and with every key, so that the time
 * taken reveals neither a key's length nor its content. */
static int index_of_key(const rf_server_config *config, const char *offered)
{
    unsigned char offered_digest[SHA256_DIGEST_LENGTH], key_digest[SHA256_DIGEST_LENGTH];
    if (!offered || !*offered || !SHA256((const unsigned char *)offered, strlen(offered), offered_digest))
        return -1;
    int index = -1;
    for (int i = config->n_api_keys - 1; i >= 0; i--) {
        const char *key = config->api_keys[i];
        if (SHA256((const unsigned char *)key, strlen(key), key_digest) &&
            CRYPTO_memcmp(offered_digest, key_digest, sizeof key_digest) == 0)
            index = i;
    }
    return index;
}

/* The token in an Authorization header, or NULL. */
static const char *bearer_token(const char *authorization)
{
    const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return NULL;
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

int rf_auth_find_key(const rf_server_config *config, const rf_exchange *exchange)
{
    int index = index_of_key(config, bearer_token(rf_exchange_header(exchange, "Authorization")));
    return index >= 0 ? index : index_of_key(config, rf_exchange_header(exchange, "x-api-key"));
}

/* Host names */

typedef struct {
    char text[256]; /* in lower case, without port or brackets; empty if it was malformed */
} host_name;

/* The name in "NAME", "NAME:PORT" or "[IPV6]:PORT". */
static host_name parse_host(const char *authority)
{
    host_name name = {{0}};
    bool is_bracketed = *authority == '[';
    const char *start = is_bracketed ? authority + 1 : authority;
    size_t n = strcspn(start, is_bracketed ? "]" : ":/");
    const char *port = start + n;
    if (is_bracketed && *port == ']')
        port++;
    bool is_port_valid = port[strspn(port, ":/0123456789")] == '\0';
    if (n >= sizeof name.text || !is_port_valid)
        return name;
    for (size_t i = 0; i < n; i++)
        name.text[i] = (char)tolower((unsigned char)start[i]);
    return name;
}

/* What follows an origin's scheme, or "" if it has none. */
static const char *authority_of(const char *origin)
{
    const char *separator = strstr(origin, "://");
    return separator ? separator + strlen("://") : "";
}

static bool is_localhost(rf_str name)
{
    return rf_str_is(name, "localhost") || rf_str_ends(name, ".localhost") || rf_str_is(name, "127.0.0.1") ||
           rf_str_is(name, "::1");
}

/* The Origin header, against cross-site requests */

/* `allowed` is a value of --allow-origin: "*", or an origin that may end in a slash. */
static bool origin_matches(const char *allowed, const char *origin)
{
    if (strcmp(allowed, "*") == 0)
        return true;
    size_t n = strlen(origin);
    return strncasecmp(allowed, origin, n) == 0 && (allowed[n] == '\0' || strcmp(allowed + n, "/") == 0);
}

/* Desktop apps, pages on localhost and the origins given with --allow-origin may call. */
static bool is_allowed_origin(const rf_server_config *config, const char *origin)
{
    static const char *const desktop_apps[] = {"app://", "tauri://", "vscode-file://", "vscode-webview://"};
    for (size_t i = 0; i < RF_COUNT(desktop_apps); i++)
        if (rf_str_starts(rf_cstr(origin), desktop_apps[i]))
            return true;
    for (int i = 0; i < config->n_origins; i++)
        if (origin_matches(config->origins[i], origin))
            return true;
    host_name name = parse_host(authority_of(origin));
    return is_localhost(rf_cstr(name.text));
}

/* Whether the page came from this server, as the dashboard does. The Host header is trusted here only because an API
 * key or is_safe_host must still pass.
 *
 * Another machine on the local network can point a name under .local at this one. It gains nothing by that if it can
 * already reach the server, or if it needs a key. So only a loopback server without keys insists on an IP address. */
static bool is_same_origin(const rf_server_config *config, bool is_loopback, const char *origin, const char *host)
{
    bool is_web = rf_str_starts(rf_cstr(origin), "http://") || rf_str_starts(rf_cstr(origin), "https://");
    if (!is_web || !host || strcasecmp(authority_of(origin), host) != 0)
        return false;
    host_name name = parse_host(host);
    return !is_loopback || config->n_api_keys || rf_is_ip_address(name.text);
}

/* The Host header, against DNS rebinding */

/* Whether `host` is a name that an outsider could not have pointed at this machine, or one that the user has allowed.
 *
 * A page's GET to its own origin has no Origin header, so is_same_origin's rule for private names applies here too. */
static bool is_safe_host(const rf_server_config *config, bool is_loopback, rf_access access, const char *host)
{
    static const char *const private_domains[] = {".internal", ".local", ".home.arpa"}; /* not in the public DNS */
    if (!host)
        return true;
    host_name name = parse_host(host);
    if (!*name.text)
        return false;
    if (is_localhost(rf_cstr(name.text)) || rf_is_ip_address(name.text) || strcasecmp(name.text, config->host) == 0)
        return true;
    if (!is_loopback && !strchr(name.text, '.')) /* this machine's or container's name on the local network */
        return true;
    bool allows_private_names = !is_loopback || access != RF_ACCESS_DASHBOARD;
    for (size_t i = 0; allows_private_names && i < RF_COUNT(private_domains); i++)
        if (rf_str_ends(rf_cstr(name.text), private_domains[i]))
            return true;
    for (int i = 0; i < config->n_origins; i++) {
        host_name allowed = parse_host(authority_of(config->origins[i]));
        if (strcmp(allowed.text, name.text) == 0 || strcmp(config->origins[i], "*") == 0)
            return true;
    }
    return false;
}

/* Admission. Each check returns 0, or else the HTTP status to refuse with, and then sets `why`. */

/* Adds the CORS headers if the origin is allowed. A request with no Origin header does not come from a web page. */
static int check_origin(const rf_server_config *config, bool is_loopback, rf_exchange *exchange, rf_error *why)
{
    const char *origin = rf_exchange_header(exchange, "Origin");
    const char *host = rf_exchange_header(exchange, "Host");
    if (!origin)
        return 0;
    if (!is_allowed_origin(config, origin) && !is_same_origin(config, is_loopback, origin, host)) {
        rf_error_set(why, RF_ERR_INPUT,
                     "pages from %.200s may not call this server; to let them, start it with --allow-origin", origin);
        return 403;
    }
    rf_exchange_add_header(exchange, "Access-Control-Allow-Origin", origin);
    rf_exchange_add_header(exchange, "Access-Control-Expose-Headers", "Retry-After, request-id, x-request-id");
    return 0;
}

/* A caller with a key may use any host name, because a page that uses DNS rebinding has no key. So may the dashboard's
 * static files on a server with keys, since they only ask for one. */
static int check_key_or_host(const rf_server_config *config, bool is_loopback, rf_access access,
                             const rf_exchange *exchange, rf_error *why)
{
    if (rf_auth_find_key(config, exchange) >= 0)
        return 0;
    if (config->n_api_keys && access == RF_ACCESS_STATIC)
        return 0;
    if (config->n_api_keys && access != RF_ACCESS_NO_KEY) {
        rf_error_set(why, RF_ERR_INPUT,
                     "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key'");
        return 401;
    }
    const char *host = rf_exchange_header(exchange, "Host");
    if (is_safe_host(config, is_loopback, access, host))
        return 0;
    rf_error_set(
        why, RF_ERR_INPUT,
        "this server does not answer to the name %.200s; call it by its address, or start it with --api-key or "
        "with --allow-origin http://%.200s",
        host, host);
    return 403;
}

static void answer_preflight(rf_exchange *exchange)
{
    const char *requested_headers = rf_exchange_header(exchange, "Access-Control-Request-Headers");
    if (requested_headers)
        rf_exchange_add_header(exchange, "Access-Control-Allow-Headers", requested_headers);
    if (rf_exchange_header(exchange, "Access-Control-Request-Private-Network"))
        rf_exchange_add_header(exchange, "Access-Control-Allow-Private-Network", "true");
    rf_exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, OPTIONS");
    rf_exchange_add_header(exchange, "Access-Control-Max-Age", "7200");
    rf_exchange_send(exchange, RF_STATUS_PREFLIGHT, NULL, &(rf_buf){0});
}

int rf_auth_admit(const rf_server_config *config, bool is_loopback, rf_access access, rf_exchange *exchange,
                  rf_error *why)
{
    rf_exchange_add_header(exchange, "Vary", "Origin");
    int status = access == RF_ACCESS_STATIC ? 0 : check_origin(config, is_loopback, exchange, why);
    if (status)
        return status;
    if (strcmp(rf_exchange_method(exchange), "OPTIONS") == 0) {
        answer_preflight(exchange);
        return RF_STATUS_PREFLIGHT;
    }
    return check_key_or_host(config, is_loopback, access, exchange, why);
}
