#include "support/scenario.h"

#include <stdio.h>

#include "backend/vulkan/vulkan.h"
#include "base/macros.h"

enum { MAX_BACKENDS = 12 };

rf_backend *rf_reference, *rf_backends[MAX_BACKENDS];
int rf_n_backends;

static rf_backend *threaded[MAX_BACKENDS]; /* the same back ends with more threads, or NULL */
static int n_failures;

static rf_values run_on(rf_backend *be, rf_scenario *scenario, const void *shape, rf_batching batching)
{
    rf_rig rig = rf_rig_start(be, 1);
    rf_values values = scenario(&rig, shape, batching);
    rf_rig_end(&rig);
    return values;
}

static void compare(const rf_values *got, const rf_values *want, double tolerance, rf_backend *be, const char *name,
                    rf_batching batching)
{
    char what[400];
    snprintf(what, sizeof what, "%s (%s), %s, steps of %d%s", be->name, be->device, name, batching.step_rows,
             tolerance ? "" : ", against other steps");
    n_failures += !rf_values_agree(got, want, tolerance, what);
}

void rf_check_batchings(rf_scenario *scenario, const void *shape, double tolerance, const char *name,
                        const rf_batching *batchings, int n_batchings)
{
    rf_values want = run_on(rf_reference, scenario, shape, batchings[0]);
    for (int b = 0; b < rf_n_backends; b++) {
        rf_values exact = {0};
        for (int i = 0; i < n_batchings; i++) {
            rf_backend *be = i == 1 && threaded[b] ? threaded[b] : rf_backends[b];
            rf_values got = run_on(be, scenario, shape, batchings[i]);
            compare(&got, &want, tolerance, be, name, batchings[i]);
            bool must_be_exact = !be->on_gpu || batchings[i].step_rows <= RF_EXACT_ROWS;
            if (must_be_exact && exact.n)
                compare(&got, &exact, 0, be, name, batchings[i]);
            if (must_be_exact && !exact.n)
                exact = got;
            else
                free(got.items);
        }
        free(exact.items);
    }
    free(want.items);
}

void rf_check_scenario(rf_scenario *scenario, const void *shape, double tolerance, const char *name)
{
    static const rf_batching batchings[] = {
        {RF_WHOLE, true}, {77, false}, {RF_EXACT_ROWS, true}, {7, false}, {1, false}};
    rf_check_batchings(scenario, shape, tolerance, name, batchings, RF_COUNT(batchings));
}

void rf_assert_checks_passed(void)
{
    int n = n_failures;
    n_failures = 0;
    assert_int_equal(n, 0);
}

rf_steps rf_steps_of(const int *lengths, rf_batching batching)
{
    rf_steps steps = {.step_rows = batching.step_rows, .together = batching.together};
    for (; lengths[steps.n_seqs]; steps.n_seqs++)
        steps.lengths[steps.n_seqs] = lengths[steps.n_seqs];
    return steps;
}

int32_t *rf_assign_pages(rf_rig *rig, const rf_steps *steps, int pages_each)
{
    rf_error err;
    int n = steps->n_seqs * pages_each;
    int32_t *pages = rf_arena_alloc(&rig->host, n, sizeof *pages, &err);
    rf_expect_ok(pages, &err);
    for (int i = 0; pages && i < n; i++) {
        int page = i % pages_each * steps->n_seqs + i / pages_each;
        pages[i] = steps->together ? page : n - 1 - page;
    }
    return pages;
}

rf_backend *rf_gpu_or_skip(void)
{
    if (!rf_backends[rf_n_backends - 1]->on_gpu)
        rf_skip_without_gpu();
    return rf_backends[rf_n_backends - 1];
}

/* "vulkan" uses every optional feature, "vulkan-dot" only integer dot products, and "vulkan-plain" none. */
static bool open_vulkan(const char *name, rf_error *err)
{
#ifdef RF_HAVE_VULKAN
    rf_vulkan_options options = {.allows_software = true, .forces_integer_dot = true, .skips_check = true};
    options.is_plain = strcmp(name, "vulkan-plain") == 0;
    options.avoids_coopmat = strcmp(name, "vulkan-dot") == 0;
    rf_backends[0] = rf_vulkan_open(options, err);
    rf_n_backends = rf_backends[0] != NULL;
    return rf_n_backends;
#else
    return rf_fail(err, RF_ERR_UNSUPPORTED, "this build cannot test %s", name);
#endif
}

static bool open_backends(const char *only, rf_error *err)
{
    if (only && strncmp(only, "vulkan", strlen("vulkan")) == 0)
        return open_vulkan(only, err);
    for (int i = 0; (!only || strcmp(only, "cpu") == 0) && rf_cpu_isa(i); i++) {
        rf_backends[rf_n_backends] = rf_cpu_open(1, rf_cpu_isa(i), err);
        if (!rf_backends[rf_n_backends])
            return false;
        threaded[rf_n_backends] = rf_cpu_open(3, rf_cpu_isa(i), err);
        if (!threaded[rf_n_backends])
            return false;
        rf_n_backends++;
    }
    if (only && strcmp(only, "cuda") != 0)
        return rf_n_backends || rf_fail(err, RF_ERR_INPUT, "name cpu, cuda, vulkan, vulkan-dot or vulkan-plain");
    rf_backends[rf_n_backends] = rf_backend_open(RF_DEVICE_CUDA, 0, err);
    if (rf_backends[rf_n_backends]) {
        rf_n_backends++;
        return true;
    }
    printf("CUDA is not tested: %s\n", err->message);
    return !only && err->code == RF_ERR_UNSUPPORTED;
}

int rf_test_backends(const struct CMUnitTest *tests, size_t n_tests, int argc, char **argv)
{
    rf_error err;
    if (!(rf_reference = rf_ref_open(&err)) || !open_backends(argc > 1 ? argv[1] : NULL, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    for (int b = 0; b < rf_n_backends; b++)
        printf("testing %s (%s)\n", rf_backends[b]->name, rf_backends[b]->device);
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    int n_failed = _cmocka_run_group_tests(argv[0], tests, n_tests, NULL, NULL);
    for (int b = 0; b < rf_n_backends; b++) {
        rf_backends[b]->close(rf_backends[b]);
        if (threaded[b])
            threaded[b]->close(threaded[b]);
    }
    rf_reference->close(rf_reference);
    return n_failed;
}
