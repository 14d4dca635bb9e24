/* check.h: cmocka, and the assertions that every unit test needs. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/str.h"

/* `call` must succeed; if it does not, the test fails with the message that it left in `err`. */
#define rf_expect_ok(call, err) ((call) ? (void)0 : rf_fail_test_at((err), __FILE__, __LINE__))

/* `call` must fail, with a message that contains `words`. */
#define rf_expect_error(call, err, words) rf_expect_error_at(!!(call), (err), (words), __FILE__, __LINE__)

#define rf_expect_str(got, want) rf_expect_str_at((got), (want), __FILE__, __LINE__)

/* The lack of a suitable GPU is the only reason to skip a test. cmocka's own skip() fails it. */
#define rf_skip_without_gpu() _skip(__FILE__, __LINE__)
#undef skip
#define skip() fail_msg("%s", "an unexpected skip; only rf_skip_without_gpu() may skip a test")

_Noreturn void rf_fail_test_at(const rf_error *err, const char *file, int line);
void rf_expect_error_at(bool ok, const rf_error *err, const char *words, const char *file, int line);
void rf_expect_str_at(rf_str got, const char *want, const char *file, int line);

int rf_remove_tree(const char *folder); /* 0 on success */
double rf_cpu_time_ms(void);            /* that all threads have used */
