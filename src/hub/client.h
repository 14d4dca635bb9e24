/* client.h: requests to huggingface.co, or to the mirror that HF_ENDPOINT names. */
#pragma once

#include "hub/listing.h"
#include "os/file.h"

enum { RF_COMMIT_DIGITS = 40 };

typedef struct {
    char text[RF_COMMIT_DIGITS + 1];
} rf_commit;

typedef struct rf_hub_client rf_hub_client;

/* Borrows `repository`. The user's token never follows a redirect to another host. With `gives_up_early`, the hub has
 * only a few seconds to first answer, or to lift a rate limit. On failure: NULL, with `err` set. */
rf_hub_client *rf_hub_client_new(const char *repository, bool gives_up_early, rf_error *err);
void rf_hub_client_free(rf_hub_client *client); /* accepts NULL */

/* Gets the latest commit of the main branch, and lists its files. Their paths and hashes are safe to use as names on
 * disk. RF_ERR_BUSY means that the hub cannot be reached at present. */
bool rf_hub_list(rf_hub_client *client, rf_commit *commit, rf_listing *listing, rf_error *err);

/* The same for a commit that is known. */
bool rf_hub_list_commit(rf_hub_client *client, const rf_commit *commit, rf_listing *listing, rf_error *err);

/* Receives the next bytes of a file, which belong at `offset`. That is 0 again if the server ignored the range. */
typedef bool rf_hub_sink(void *context, uint64_t offset, rf_str bytes, rf_error *err);

/* Sends bytes [start, end) of the file to `sink`. A broken transfer is resumed for as long as it makes progress.
 * RF_ERR_UNSUPPORTED means that the server mishandles a range that stops before the end of the file. */
bool rf_hub_fetch(rf_hub_client *client, const rf_commit *commit, const rf_hub_file *file, uint64_t start, uint64_t end,
                  rf_hub_sink *sink, void *context, rf_error *err);
