/* The thread pool, and the limits that size it. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"
#include "os/file.h"
#include "os/machine.h"
#include "os/pool.h"
#include "support/check.h"

enum { N_THREADS = 5, MAX_ITEMS = 40 };

typedef struct {
    int visits[MAX_ITEMS];
    atomic_int busy[N_THREADS], n_clashes, n_started;
} tally;

static void count_visit(void *context, int item, int thread)
{
    tally *t = context;
    t->n_clashes += t->busy[thread]++;
    t->visits[item]++;
    t->busy[thread]--;
}

static void test_each_item_runs_once(void **state)
{
    (void)state;
    rf_error err;
    rf_random random = {1};
    rf_pool *pool = rf_pool_new(N_THREADS, &err);
    rf_expect_ok(pool, &err);
    for (int loop = 0; loop < 20000; loop++) {
        tally t = {0};
        int n_items = rf_random_below(&random, MAX_ITEMS);
        if (loop % 200 == 0)
            usleep(rf_random_below(&random, 600)); /* catches the workers at every stage of falling asleep */
        rf_pool_run(pool, n_items, count_visit, &t);
        for (int i = 0; i < MAX_ITEMS; i++)
            assert_int_equal(t.visits[i], i < n_items);
        assert_int_equal(t.n_clashes, 0);
    }
    rf_pool_free(pool);
}

/* A barrier: returns only once every thread has entered it. */
static void wait_for_all(void *context, int item, int thread)
{
    (void)item;
    tally *t = context;
    t->visits[thread]++;
    t->n_started++;
    for (int tries = 0; t->n_started < N_THREADS && tries < 20000; tries++)
        usleep(500);
}

static void test_idle_threads_sleep_and_all_wake(void **state)
{
    (void)state;
    rf_error err;
    rf_pool *pool = rf_pool_new(N_THREADS, &err);
    rf_expect_ok(pool, &err);
    double before = rf_cpu_time_ms();
    usleep(200000);
    assert_true(rf_cpu_time_ms() - before < 20);

    tally t = {0};
    rf_pool_run(pool, N_THREADS, wait_for_all, &t);
    for (int thread = 0; thread < N_THREADS; thread++)
        assert_int_equal(t.visits[thread], 1);
    rf_pool_free(pool);
}

#ifdef __linux__

static int make_root(void **state)
{
    static char root[32];
    snprintf(root, sizeof root, "/tmp/riffle-machine-XXXXXX");
    return (*state = mkdtemp(root)) ? 0 : -1;
}

static int remove_root(void **state)
{
    return rf_remove_tree(*state);
}

static void write_file(const char *root, const char *folder, const char *name, const char *text)
{
    rf_error err;
    rf_path path;
    rf_str content = rf_cstr(text);
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", root, folder) && rf_folder_make(path.text, 0700, &err) &&
                     rf_path_format(&path, &err, "%s/%s/%s", root, folder, name) &&
                     rf_file_replace(path.text, &content, 1, &err),
                 &err);
}

static void test_the_tightest_cgroup_limit_applies(void **state)
{
    const char *root = *state;
    int n_allowed = rf_machine_cores_at(root);
    write_file(root, "proc", "meminfo", "MemTotal: 9000 kB\nMemAvailable:   5000 kB\n");
    write_file(root, "proc/self", "cgroup", "0::/outer/inner\n");
    write_file(root, "sys/fs/cgroup/outer/inner", "cpu.max", "max 100000\n");
    write_file(root, "sys/fs/cgroup/outer/inner", "memory.max", "max\n");
    write_file(root, "sys/fs/cgroup/outer/inner", "memory.current", "100\n");
    assert_int_equal(rf_machine_cores_at(root), n_allowed);
    assert_int_equal(rf_machine_free_bytes_at(root), 5000 * 1024);

    write_file(root, "sys/fs/cgroup/outer", "cpu.max", "20000 100000\n");
    write_file(root, "sys/fs/cgroup/outer", "memory.max", "9000\n");
    write_file(root, "sys/fs/cgroup/outer", "memory.current", "8000\n");
    write_file(root, "sys/fs/cgroup/outer", "memory.stat", "anon 7000\ninactive_file 300\nactive_file 40\n");
    assert_int_equal(rf_machine_cores_at(root), 1);
    assert_int_equal(rf_machine_free_bytes_at(root), 1340);
}

/* In a container the listed path is the host's, and the limits are at the top. */
static void test_cgroup_v1_limits_apply(void **state)
{
    const char *root = *state;
    int n_allowed = rf_machine_cores_at(root);
    write_file(root, "proc/self", "cgroup", "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n");
    write_file(root, "sys/fs/cgroup/cpu,cpuacct", "cpu.cfs_period_us", "100000\n");
    write_file(root, "sys/fs/cgroup/cpu,cpuacct", "cpu.cfs_quota_us", "-1\n");
    write_file(root, "sys/fs/cgroup/memory", "memory.limit_in_bytes", "9000\n");
    write_file(root, "sys/fs/cgroup/memory", "memory.usage_in_bytes", "2000\n");
    assert_int_equal(rf_machine_cores_at(root), n_allowed);
    assert_int_equal(rf_machine_free_bytes_at(root), 7000);

    write_file(root, "sys/fs/cgroup/cpu,cpuacct", "cpu.cfs_quota_us", "100000\n");
    assert_int_equal(rf_machine_cores_at(root), 1);
}

static void test_siblings_are_one_core(void **state)
{
    for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); cpu++) {
        char folder[64];
        snprintf(folder, sizeof folder, "sys/devices/system/cpu/cpu%d/topology", cpu);
        write_file(*state, folder, "thread_siblings_list", "0-1023\n");
    }
    assert_int_equal(rf_machine_cores_at(*state), 1);
}

#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_item_runs_once),
        cmocka_unit_test(test_idle_threads_sleep_and_all_wake),
#ifdef __linux__
        cmocka_unit_test_setup_teardown(test_the_tightest_cgroup_limit_applies, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_cgroup_v1_limits_apply, make_root, remove_root),
        cmocka_unit_test_setup_teardown(test_siblings_are_one_core, make_root, remove_root),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
