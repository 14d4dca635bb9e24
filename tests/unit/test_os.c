/* test_os.c: the promises of src/os/ that differ most between systems. */
#include <errno.h>
#include <math.h>

#include "base/macros.h"
#include "base/random.h"
#include "base/wildcard.h"
#include "os/file.h"
#include "os/folder.h"
#include "os/gnu.h"
#include "os/lock.h"
#include "os/machine.h"
#include "os/pages.h"
#include "os/socket.h"
#include "os/thread.h"
#include "support/check.h"

#ifdef __GLIBC__
#include <fnmatch.h>
#endif

static rf_error err;
static rf_path root;

static int make_root(void **state)
{
    (void)state;
    return !rf_folder_make_temporary(&root, &err);
}

static int remove_root(void **state)
{
    (void)state;
    return rf_remove_tree(root.text);
}

static rf_path put(const char *folder, const char *name, const char *text)
{
    rf_path path;
    rf_str content = rf_cstr(text);
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", root.text, folder) && rf_folder_make(path.text, 0700, &err) &&
                     rf_path_format(&path, &err, "%s/%s/%s", root.text, folder, name) &&
                     rf_file_replace(path.text, &content, 1, &err),
                 &err);
    return path;
}

static void expect_content(const char *path, const char *text)
{
    rf_buf bytes = {0};
    rf_expect_ok(rf_file_read(path, &bytes, &err), &err);
    rf_expect_str(rf_buf_str(&bytes), text);
    rf_buf_free(&bytes);
}

static void test_long_paths_in_any_script_hold_any_bytes(void **state)
{
    (void)state;
    rf_buf folder = {0};
    while (folder.n < 700)
        rf_buf_puts(&folder, "мои модели 模型 🙂/");
    rf_path path = put(folder.p, "é.txt", "a\r\nb\n\x1a!"), real;
    assert_true(rf_fs_real_path(path.text, &real) && rf_path_is_absolute(real.text));
    assert_true(rf_str_ends(rf_cstr(real.text), "/мои модели 模型 🙂/é.txt"));
    expect_content(real.text, "a\r\nb\n\x1a!");
    rf_buf_free(&folder);
}

static void test_a_file_in_use_can_be_replaced_and_deleted(void **state)
{
    (void)state;
    rf_mapping old;
    rf_path path = put("f", "model", "old");
    rf_expect_ok(rf_file_map(path.text, &old, &err), &err);
    int fd = rf_io_open(path.text, RF_OPEN_READ);
    assert_true(rf_file_is_mapped(path.text, &old));
    put("f", "model", "newer");
    assert_false(rf_file_is_mapped(path.text, &old));
    expect_content(path.text, "newer");
    rf_pages_evict(old.bytes, old.n_bytes);
    assert_memory_equal(old.bytes, "old", 3);
    rf_file_unmap(&old);
    rf_io_close(fd);

    rf_expect_ok(rf_file_map(path.text, &old, &err), &err);
    assert_true(rf_fs_delete(path.text));
    assert_memory_equal(old.bytes, "newer", 5);
    rf_file_unmap(&old);
    rf_names left = {0};
    rf_expect_ok(rf_folder_glob(&left, root.text, "f/*", &err), &err);
    assert_int_equal(left.n, 0);
    rf_names_free(&left);
}

static void test_a_lock_excludes_lockers_but_not_readers(void **state)
{
    (void)state;
    rf_path path = put("f", "record.json", "{}");
    int held = rf_lock_open(path.text, RF_OPEN_READ, false);
    assert_true(held >= 0);
    assert_true(rf_lock_open(path.text, RF_OPEN_WRITE, false) < 0 && errno == EWOULDBLOCK);
    expect_content(path.text, "{}");
    rf_io_close(held);
    held = rf_lock_open(path.text, RF_OPEN_WRITE, false);
    assert_true(held >= 0);
    rf_io_close(held);
}

static void test_offsets_pass_4_gib_and_appends_go_to_the_end(void **state)
{
    (void)state;
    rf_file_info info = {0};
    rf_path path = put("f", "log", "a");
    int fd = rf_io_open(path.text, RF_OPEN_WRITE | RF_OPEN_APPEND);
    assert_true(rf_file_write_all(fd, RF_STR("b")) && rf_io_close(fd));
    expect_content(path.text, "ab");
    assert_true(rf_io_open(path.text, RF_OPEN_WRITE | RF_OPEN_NEW) < 0 && errno == EEXIST);

    fd = rf_io_open(path.text, RF_OPEN_WRITE);
    assert_true(rf_io_resize(fd, 5 * RF_GIB) && rf_io_write_at(fd, "c", 1, 5 * RF_GIB) == 1 && rf_io_close(fd));
    assert_true(rf_fs_set_modified(path.text, 4102444800123) && rf_fs_info(path.text, &info));
    assert_int_equal(info.n_bytes, 5 * RF_GIB + 1);
    assert_int_equal(info.modified_s * 1000 + info.modified_ns / 1000000, 4102444800123);
}

static void test_a_glob_is_sorted_and_takes_the_folder_literally(void **state)
{
    (void)state;
    const char *const names[] = {"b.gguf", "a.gguf", ".hidden.gguf", "c.txt"};
    for (size_t i = 0; i < RF_COUNT(names); i++)
        put("[x]/inner", names[i], "");
    rf_path folder;
    rf_names found = {0};
    rf_expect_ok(rf_path_format(&folder, &err, "%s/[x]", root.text) &&
                     rf_folder_glob(&found, folder.text, "*/*.gguf", &err) &&
                     rf_folder_glob(&found, folder.text, "absent/*", &err),
                 &err);
    assert_int_equal(found.n, 2);
    assert_true(rf_str_ends(rf_cstr(found.items[0]), "/[x]/inner/a.gguf"));
    assert_true(rf_fs_is_private_folder(folder.text));
    assert_true(!rf_folder_list(&found, found.items[0]) && found.n == 2);
    rf_names_free(&found);
}

static void random_text(char *text, rf_random *random, const char *const *pieces, int n_pieces, int max_pieces)
{
    *text = '\0';
    for (int n = rf_random_below(random, max_pieces + 1); n > 0; n--)
        text += sprintf(text, "%s", pieces[rf_random_below(random, n_pieces)]);
}

static void test_wildcards_match_as_in_a_shell(void **state)
{
    (void)state;
    assert_true(rf_wildcard_matches("*.[ch]", "a.b.c") && rf_wildcard_matches("[!a-c]?\\*", "dx*"));
    assert_true(rf_wildcard_matches("[", "[") && !rf_wildcard_matches("a\\", "a\\"));
#ifdef __GLIBC__
    static const char *const parts[] = {"a",   "b", "*", "?", "[ab]", "[!a]", "[a-c]", "[]-]", "[[:digit:]b]",
                                        "\\*", "]"};
    static const char *const letters[] = {"a", "b", "c", "1", "*", "]", "-"};
    rf_random random = {1};
    for (int trial = 0; trial < 50000; trial++) {
        char pattern[80], name[8];
        random_text(pattern, &random, parts, RF_COUNT(parts), 5);
        random_text(name, &random, letters, RF_COUNT(letters), 5);
        if (rf_wildcard_matches(pattern, name) != (fnmatch(pattern, name, 0) == 0))
            fail_msg("%s against %s", pattern, name);
    }
#endif
}

static int compare_by_sign(const void *a, const void *b, void *sign)
{
    return *(int *)sign * (*(const char *)a - *(const char *)b);
}

static void test_the_gnu_functions_agree_with_iso_c(void **state)
{
    (void)state;
    static const char *const letters[] = {"a", "b", "\xff"};
    rf_random random = {2};
    for (int trial = 0; trial < 20000; trial++) {
        char text[32], needle[8];
        random_text(text, &random, letters, RF_COUNT(letters), 30);
        random_text(needle, &random, letters, RF_COUNT(letters), 5);
        assert_ptr_equal(rf_memmem(text, strlen(text), needle, strlen(needle)), strstr(text, needle));
        assert_ptr_equal(rf_strcasestr(text, needle), strstr(text, needle));
        assert_ptr_equal(rf_memrchr(text, '\xff', strlen(text)), strrchr(text, '\xff'));
    }
    assert_string_equal(rf_strcasestr("bge-Reranker", "rerank"), "Reranker");
    char word[] = "acb";
    rf_qsort_r(word, 3, 1, compare_by_sign, &(int){-1});
    assert_string_equal(word, "cba");
}

static void test_a_timed_wait_lasts_until_its_deadline(void **state)
{
    (void)state;
    rf_worker worker;
    rf_worker_init(&worker);
    rf_worker_lock(&worker);
    double deadline_ms = rf_deadline(30);
    int n_wakes = 0;
    while (rf_worker_wait(&worker, deadline_ms))
        n_wakes++;
    assert_true(rf_now_ms() >= deadline_ms - 0.01 && n_wakes < 20);
    rf_worker_unlock(&worker);
    rf_worker_close(&worker);
}

static void test_the_machine_is_described(void **state)
{
    (void)state;
    assert_in_range(rf_machine_cores(), 1, rf_machine_threads());
    assert_true(rf_machine_free_bytes() > RF_MIB && rf_machine_resident_bytes() > 0 && *rf_machine_processor().text);
    assert_true(rf_is_ip_address("::1") && rf_is_ipv4_loopback("127.1.2.3") && !rf_is_ip_address("localhost"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_long_paths_in_any_script_hold_any_bytes, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_a_file_in_use_can_be_replaced_and_deleted, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_a_lock_excludes_lockers_but_not_readers, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_offsets_pass_4_gib_and_appends_go_to_the_end, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_a_glob_is_sorted_and_takes_the_folder_literally, make_root, remove_root),
        cmocka_unit_test(test_wildcards_match_as_in_a_shell),
        cmocka_unit_test(test_the_gnu_functions_agree_with_iso_c),
        cmocka_unit_test(test_a_timed_wait_lasts_until_its_deadline),
        cmocka_unit_test(test_the_machine_is_described),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
