#include "request/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/utf8.h"
#include "compress/trace.h"

bool rf_report_note(rf_report *report, const char *format, ...)
{
    char *reason = report->reason, clause[sizeof report->reason];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(clause, sizeof clause, format, arguments);
    va_end(arguments);
    size_t used = strlen(reason), room = sizeof report->reason - used;
    if (snprintf(reason + used, room, "%s%s", used ? "; " : "", clause) >= (int)room)
        reason[rf_utf8_valid_prefix(rf_cstr(reason))] = '\0';
    return true;
}

json_t *rf_draft_stats_json(const rf_draft_stats *draft_stats)
{
    json_t *methods = json_object();
    for (rf_method method = 0; method < RF_N_METHODS; method++)
        if (draft_stats[method].drafted)
            methods = rf_json_with(methods, rf_method_name(method),
                                   json_pack("{sI sI}", "drafted", (json_int_t)draft_stats[method].drafted, "accepted",
                                             (json_int_t)draft_stats[method].accepted));
    return methods;
}

void rf_draft_stats_describe(rf_buf *out, const rf_draft_stats *draft_stats)
{
    for (rf_method method = 0; method < RF_N_METHODS; method++)
        if (draft_stats[method].drafted)
            rf_buf_printf(out, ", %s had %" PRIu64 " of %" PRIu64 " draft tokens accepted", rf_method_name(method),
                          draft_stats[method].accepted, draft_stats[method].drafted);
}

static double to_microsecond(double ms)
{
    return round(ms * 1e3) / 1e3;
}

static const char *path_name(const rf_report *report)
{
    if (report->n_pieces)
        return "pieces";
    return report->compressed ? "compressed" : "full";
}

json_t *rf_report_json(const rf_report *report)
{
    /* clang-format off */
    return json_pack("{ss so ss si si si si si si sb sf sf sf sf so so}",
                     "path", path_name(report),
                     "reason", rf_json_string(rf_cstr(report->reason)),
                     "backend", report->backend ? report->backend : "",
                     "prompt_tokens", report->prompt_tokens,
                     "cached_tokens", report->cached_tokens,
                     "prefilled_tokens", report->prefilled_tokens,
                     "recalled_tokens", report->recalled_tokens,
                     "pieces", report->n_pieces,
                     "images_encoded", report->images_encoded,
                     "background_prefill", report->used_background_prefill,
                     "score_ms", to_microsecond(report->score_ms),
                     "encode_ms", to_microsecond(report->encode_ms),
                     "prefill_ms", to_microsecond(report->prefill_ms),
                     "ttft_ms", to_microsecond(report->ttft_ms),
                     "signals", rf_signals_json(report->signals),
                     "speculation", rf_draft_stats_json(report->speculation));
    /* clang-format on */
}

static void describe_time(rf_buf *out, double ms)
{
    if (ms < 1000)
        rf_buf_printf(out, "%.0f ms", ms);
    else
        rf_buf_printf(out, "%.2f s", ms / 1e3);
}

static void describe_scoring(rf_buf *out, const rf_report *report)
{
    const char *separator = ", scored by ";
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (report->signals & RF_SIGNAL(signal)) {
            rf_buf_printf(out, "%s%s", separator, rf_signal_name(signal));
            separator = " + ";
        }
    rf_buf_puts(out, " in ");
    describe_time(out, report->score_ms);
}

void rf_report_describe(rf_buf *out, const rf_report *report)
{
    rf_buf_printf(out, "%s on %s: %d prompt tokens, %d cached, %d prefilled in ", path_name(report),
                  report->backend ? report->backend : "no back end", report->prompt_tokens, report->cached_tokens,
                  report->prefilled_tokens);
    describe_time(out, report->prefill_ms);
    if (report->recalled_tokens)
        rf_buf_printf(out, " (%d recalled)", report->recalled_tokens);
    if (report->images_encoded) {
        rf_buf_printf(out, ", %d image%s encoded in ", report->images_encoded, report->images_encoded == 1 ? "" : "s");
        describe_time(out, report->encode_ms);
    }
    if (report->signals)
        describe_scoring(out, report);
    if (report->reply_tokens) {
        rf_buf_puts(out, "; first token after ");
        describe_time(out, report->ttft_ms);
    }
    if (report->reply_tokens > 1 && report->decode_ms > 0)
        rf_buf_printf(out, ", %d tokens at %.1f a second", report->reply_tokens,
                      (report->reply_tokens - 1) * 1e3 / report->decode_ms);
    rf_draft_stats_describe(out, report->speculation);
    if (report->reason[0])
        rf_buf_printf(out, "; %s", report->reason);
}
