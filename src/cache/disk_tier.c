/* A block's file is named IDENTITY-KEY-TOKENS. It contains a header, and then the bytes in the back end's layout. */
#include "cache/disk_tier.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/macros.h"
#include "cache/disk_budget.h"
#include "os/io.h"

enum { FORMAT_VERSION = 1 };

/* Little-endian. Every later version must begin with the same magic and version fields. */
typedef struct {
    char magic[8];
    uint32_t version, n_tokens;
    uint64_t identity;
    unsigned char key[RF_KEY_BYTES];
    uint64_t n_bytes, checksum; /* of the bytes after the header */
} header;

_Static_assert(sizeof(header) == 56, "the header has no padding");

struct rf_disk {
    rf_path folders[2]; /* indexed by is_state */
    uint64_t identity;
    rf_disk_budget budget;   /* only the writer changes it */
    _Atomic bool is_failing; /* the last write failed, and a warning has been logged */
};

/* File names */

typedef struct {
    char text[80];
} file_name;

static file_name name_of(uint64_t identity, const rf_block *block)
{
    uint64_t key[2];
    memcpy(key, block->key, sizeof key);
    file_name name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "-%016" PRIx64 "%016" PRIx64 "-%d", identity, key[0], key[1],
             block->n_tokens);
    return name;
}

/* Fills in the block that a file contains. False if the file belongs to another identity. */
static bool parse_name(const rf_disk *disk, const rf_stored_file *file, rf_block *block)
{
    uint64_t key[2] = {0};
    /* NOLINTNEXTLINE(cert-err34-c): the name is formatted again and compared */
    sscanf(file->name, "%*16[0-9a-f]-%16" SCNx64 "%16" SCNx64, &key[0], &key[1]);
    *block = (rf_block){.n_tokens = file->n_tokens, .is_state = file->kind == RF_STORED_STATE};
    memcpy(block->key, key, sizeof key);
    return strcmp(file->name, name_of(disk->identity, block).text) == 0;
}

/* This cannot fail, because rf_disk_open has checked that the longest name fits. */
static rf_path path_of(const rf_disk *disk, const rf_block *block)
{
    rf_path path;
    rf_error ignored;
    rf_path_format(&path, &ignored, "%s/%s", disk->folders[block->is_state].text, name_of(disk->identity, block).text);
    return path;
}

/* Opening */

static void log_other_identities(const rf_disk *disk)
{
    const char *cache_dir = disk->budget.config.cache_dir;
    rf_stored_files files = {0};
    rf_prompts_list(cache_dir, RF_STORED_PAGE, &files);
    rf_prompts_list(cache_dir, RF_STORED_STATE, &files);
    size_t n_others = 0;
    for (size_t i = 0; i < files.n; i++) {
        rf_block block;
        if (!files.items[i].is_temporary && !parse_name(disk, &files.items[i], &block))
            n_others++;
    }
    free(files.items);
    if (n_others)
        rf_log("ignoring %zu cache files in %s/prompts that belong to other models or settings", n_others, cache_dir);
}

rf_disk *rf_disk_open(const char *cache_dir, uint64_t identity, size_t budget_bytes, rf_error *err)
{
    rf_path longest;
    rf_disk *disk = rf_alloc(1, sizeof *disk, err);
    if (!disk || !rf_prompts_subfolder(&disk->folders[false], cache_dir, RF_STORED_PAGE, err) ||
        !rf_prompts_subfolder(&disk->folders[true], cache_dir, RF_STORED_STATE, err) ||
        !rf_path_format(&longest, err, "%s/%*s", disk->folders[true].text, (int)sizeof(file_name), "")) {
        free(disk);
        return NULL;
    }
    disk->identity = identity;
    disk->budget.config = (rf_disk_config){cache_dir, budget_bytes};
    rf_disk_budget_enforce(&disk->budget);
    log_other_identities(disk);
    return disk;
}

void rf_disk_close(rf_disk *disk)
{
    free(disk);
}

size_t rf_disk_budget_bytes(const rf_disk *disk)
{
    return disk->budget.config.budget_bytes;
}

/* Writing */

/* Leaves 2% of the file system free, or 1 GiB if that is less, so that the cache never fills a disk. */
static bool check_free_space(const char *folder, size_t n_bytes, rf_error *err)
{
    uint64_t total_bytes, free_bytes;
    if (!rf_fs_space(folder, &total_bytes, &free_bytes) || !total_bytes)
        return true;
    if (free_bytes < n_bytes + RF_MIN(RF_GIB, total_bytes / 50))
        return rf_fail(err, RF_ERR_IO, "the disk of %s is nearly full; free some space, or lower --cache-disk", folder);
    return true;
}

static header header_of(const rf_disk *disk, const rf_block *block, const void *bytes, size_t n_bytes)
{
    header head = {
        .version = FORMAT_VERSION,
        .n_tokens = block->n_tokens,
        .identity = disk->identity,
        .n_bytes = n_bytes,
        .checksum = XXH3_64bits(bytes, n_bytes),
    };
    memcpy(head.magic, RF_BLOCK_MAGIC, sizeof head.magic);
    memcpy(head.key, block->key, RF_KEY_BYTES);
    return head;
}

static void note_write_failure(rf_disk *disk, const rf_error *err)
{
    if (!disk->is_failing)
        rf_warn("new conversations will not survive a restart: %s", err->message);
    disk->is_failing = true;
}

void rf_disk_write(rf_disk *disk, const rf_block *block, rf_priority priority, const void *bytes, size_t n_bytes)
{
    rf_stored_file file = {.n_tokens = block->n_tokens, .priority = priority, .n_bytes = sizeof(header) + n_bytes};
    const char *folder = disk->folders[block->is_state].text;
    rf_error err;
    if (!rf_folder_make(folder, 0700, &err) || !check_free_space(folder, file.n_bytes, &err)) {
        note_write_failure(disk, &err);
        return;
    }
    if (!rf_disk_budget_reserve(&disk->budget, &file))
        return;
    header head = header_of(disk, block, bytes, n_bytes);
    rf_str parts[] = {{(const char *)&head, sizeof head}, {bytes, n_bytes}};
    if (!rf_file_replace(path_of(disk, block).text, parts, RF_COUNT(parts), &err)) {
        note_write_failure(disk, &err);
        return;
    }
    rf_disk_set_priority(disk, block, priority);
    disk->is_failing = false;
}

bool rf_disk_fails(const rf_disk *disk)
{
    return disk->is_failing;
}

/* Looking up */

bool rf_disk_has(const rf_disk *disk, const rf_block *block)
{
    return rf_is_file(path_of(disk, block).text);
}

bool rf_disk_set_priority(const rf_disk *disk, const rf_block *block, rf_priority priority)
{
    return rf_prompts_set_priority(path_of(disk, block).text, priority) || rf_disk_has(disk, block);
}

bool rf_disk_raise(const rf_disk *disk, const rf_block *block, rf_priority priority)
{
    rf_priority current;
    if (!rf_prompts_get_priority(path_of(disk, block).text, &current))
        return false;
    return current >= priority || rf_disk_set_priority(disk, block, priority);
}

void rf_disk_list_states(const rf_disk *disk, rf_blocks *states)
{
    rf_stored_files files = {0};
    rf_error ignored;
    rf_prompts_list(disk->budget.config.cache_dir, RF_STORED_STATE, &files);
    for (size_t i = 0; i < files.n; i++) {
        rf_block block;
        if (parse_name(disk, &files.items[i], &block) && !rf_array_push(states, block, &ignored))
            break;
    }
    free(files.items);
}

/* Reading and removing. The file's name here is a hash that riffle has just computed, so the file is riffle's own even
 * if its content is damaged. */

/* On failure `errno` says why, and is 0 if the file is too short. */
static bool read_exactly(int fd, void *bytes, size_t n_bytes)
{
    for (size_t done = 0; done < n_bytes;) {
        errno = 0;
        int64_t n = rf_io_read(fd, (char *)bytes + done, n_bytes - done);
        if (n <= 0 && errno != EINTR)
            return false;
        done += RF_MAX(n, 0);
    }
    return true;
}

static int open_block(const char *path)
{
    return rf_io_open(path, RF_OPEN_READ | RF_OPEN_NO_WAIT);
}

static bool is_later_version(const header *head)
{
    return memcmp(head->magic, RF_BLOCK_MAGIC, sizeof head->magic) == 0 && head->version > FORMAT_VERSION;
}

void rf_disk_remove(const rf_disk *disk, const rf_block *block)
{
    rf_path path = path_of(disk, block);
    header head = {0};
    int fd = open_block(path.text);
    if (fd < 0)
        return;
    read_exactly(fd, &head, sizeof head);
    rf_io_close(fd);
    if (!is_later_version(&head))
        rf_fs_delete(path.text);
}

/* A lack of memory or descriptors is temporary: RF_ERR_BUSY. Any other error means that the file must be rewritten. */
static bool fail_reading(rf_error *err)
{
    if (!errno)
        return rf_fail(err, RF_ERR_INPUT, "is cut short");
    bool is_temporary = errno == ENOMEM || errno == EMFILE || errno == ENFILE;
    return rf_fail(err, is_temporary ? RF_ERR_BUSY : RF_ERR_INPUT, "cannot be read: %s", strerror(errno));
}

/* Fails with RF_ERR_INPUT if no version of riffle could use the file. */
static bool read_and_verify(const rf_disk *disk, const rf_block *block, int fd, void *bytes, size_t n_bytes,
                            rf_error *err)
{
    header found = {0};
    bool is_complete = read_exactly(fd, &found, sizeof found) && read_exactly(fd, bytes, n_bytes);
    if (is_later_version(&found))
        return rf_fail(err, RF_ERR_UNSUPPORTED, "is from a later version of riffle");
    if (!is_complete)
        return fail_reading(err);
    header expected = header_of(disk, block, bytes, n_bytes);
    if (memcmp(&found, &expected, offsetof(header, checksum)) != 0)
        return rf_fail(err, RF_ERR_INPUT, "is damaged, or was made for another model or prompt");
    if (found.checksum != expected.checksum)
        return rf_fail(err, RF_ERR_INPUT, "is damaged");
    return true;
}

rf_disk_outcome rf_disk_read(const rf_disk *disk, const rf_block *block, void *bytes, size_t n_bytes)
{
    rf_path path = path_of(disk, block);
    int fd = open_block(path.text);
    if (fd < 0 && errno == ENOENT)
        return RF_DISK_LOST;
    rf_error problem;
    bool ok = fd < 0 ? fail_reading(&problem) : read_and_verify(disk, block, fd, bytes, n_bytes, &problem);
    if (fd >= 0)
        rf_io_close(fd);
    if (ok)
        return RF_DISK_READ;
    rf_warn("ignoring the cache file %s, which %s", path.text, problem.message);
    if (problem.code != RF_ERR_INPUT)
        return RF_DISK_UNAVAILABLE;
    rf_fs_delete(path.text);
    return RF_DISK_LOST;
}
