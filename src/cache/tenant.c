#include "cache/tenant.h"

#define OPENSSL_SUPPRESS_DEPRECATED /* the newer hash functions allocate, and so can fail */
#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <stdio.h>

#include "base/log.h"
#include "cache/folder.h"
#include "os/json_file.h"
#include "os/lock.h"

/* Stored prompts are named after tenants, so neither the key derivation nor the hashes here may change. */
#define KEY_SALT "riffle tenant"
enum { KEY_ITERATIONS = 10000, RECORD_VERSION = 1 };

/* SHA-256 of the label, the tenant and the data, truncated to `n_out` bytes. */
static void keyed_hash(void *out, size_t n_out, const char *label, rf_tenant tenant, const void *data, size_t n_data)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, label, strlen(label) + 1);
    SHA256_Update(&hash, tenant.id, sizeof tenant.id);
    SHA256_Update(&hash, data, n_data);
    SHA256_Final(digest, &hash);
    memcpy(out, digest, n_out);
}

rf_tenant rf_tenant_with_salt(rf_tenant tenant, rf_str salt)
{
    rf_tenant salted = tenant;
    if (salt.n)
        keyed_hash(salted.id, sizeof salted.id, "salt", tenant, salt.p, salt.n);
    return salted;
}

uint64_t rf_tenant_hash(rf_tenant tenant, uint64_t content_hash)
{
    uint64_t hash = content_hash;
    if (!rf_tenant_is_default(tenant))
        keyed_hash(&hash, sizeof hash, "content", tenant, &content_hash, sizeof content_hash);
    return hash;
}

rf_cache_salt rf_tenant_cache_salt(rf_tenant tenant)
{
    rf_cache_salt salt;
    for (size_t i = 0; i < RF_TENANT_BYTES; i++)
        snprintf(salt.text + 2 * i, 3, "%02x", tenant.id[i]);
    return salt;
}

/* The default tenant's owner.
 *
 * CACHE_DIR/riffle-keys.json is {"version": 1, "default_tenant": HEX}: the fingerprint of the key that inherited the
 * prompts, or 0 if none did. It is outside prompts/, so that clearing the cache does not let another key inherit what a
 * running server goes on writing. */

static uint64_t fingerprint_of(rf_tenant tenant)
{
    return rf_tenant_hash(tenant, 0);
}

static bool write_owner(const char *path, uint64_t owner, rf_error *err)
{
    char hex[17];
    snprintf(hex, sizeof hex, "%016" PRIx64, owner);
    return rf_record_write(path, RECORD_VERSION, json_pack("{s:s}", "default_tenant", hex), err);
}

/* A damaged record is replaced by one with no owner, since nothing says any longer whose the prompts were. */
static bool read_owner(const char *path, uint64_t *owner, rf_error *err)
{
    json_t *record = rf_record_read(path, RECORD_VERSION, err);
    const char *hex = json_string_value(json_object_get(record, "default_tenant"));
    bool is_valid = hex != NULL;
    *owner = is_valid ? strtoull(hex, NULL, 16) : 0;
    json_decref(record);
    if (is_valid)
        return true;
    if (!write_owner(path, 0, err))
        return false;
    rf_warn("%s was damaged, so prompts that were stored without a key are no longer used", path);
    return true;
}

/* Reads the record, or creates it. The lock makes servers that start together agree. */
static bool find_owner(const char *cache_dir, rf_tenant first, uint64_t *owner, rf_error *err)
{
    rf_path path;
    if (!rf_path_format(&path, err, "%s/riffle-keys.json", cache_dir) || !rf_folder_make(cache_dir, 0700, err))
        return false;
    int lock = rf_lock_open(path.text, RF_OPEN_READ, true);
    if (lock < 0)
        return rf_fail(err, RF_ERR_IO, "cannot open %s: %s; check its permissions", path.text, strerror(errno));
    bool ok;
    rf_file_info info;
    if (rf_io_info(lock, &info) && info.n_bytes > 0) {
        ok = read_owner(path.text, owner, err);
    } else { /* taking the lock has just created it */
        *owner = rf_prompts_exist(cache_dir) ? fingerprint_of(first) : 0;
        ok = write_owner(path.text, *owner, err);
    }
    rf_io_close(lock);
    return ok;
}

bool rf_tenants_from_keys(rf_tenant *tenants, const char *const *keys, int n_keys, const char *cache_dir, rf_error *err)
{
    for (int i = 0; i < n_keys; i++)
        if (!PKCS5_PBKDF2_HMAC(keys[i], -1, (const unsigned char *)KEY_SALT, sizeof KEY_SALT - 1, KEY_ITERATIONS,
                               EVP_sha256(), RF_TENANT_BYTES, tenants[i].id))
            return rf_fail_memory(err);
    if (!n_keys || !cache_dir)
        return true;

    uint64_t owner;
    rf_error problem;
    if (!find_owner(cache_dir, tenants[0], &owner, &problem)) {
        rf_warn("prompts that were stored without a key are not used: %s", problem.message);
        return true;
    }
    for (int i = 0; i < n_keys; i++)
        if (fingerprint_of(tenants[i]) == owner)
            tenants[i] = (rf_tenant){0};
    return true;
}
