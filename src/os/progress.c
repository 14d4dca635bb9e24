#include "os/progress.h"

#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "os/clock.h"
#include "os/io.h"

enum { BAR_WIDTH = 20, TERMINAL_INTERVAL_MS = 100, LOG_INTERVAL_MS = 10000 };

rf_progress rf_progress_start(uint64_t total_bytes)
{
    double now_ms = rf_now_ms();
    return (rf_progress){.total_bytes = total_bytes,
                         .start_ms = now_ms,
                         .shown_ms = now_ms,
                         .on_terminal = rf_io_is_terminal(RF_STDERR)};
}

static void show(rf_progress *p)
{
    p->shown_ms = rf_now_ms();
    double total = (double)RF_MAX(p->total_bytes, 1);
    double share = RF_MIN((double)p->done_bytes / total, 1);
    double rate = (double)p->fresh_bytes / RF_MAX(p->shown_ms - p->start_ms, 1) * 1e3;
    char speed[32] = "", left[32] = "", line[128];
    if (rate > 0)
        snprintf(speed, sizeof speed, ", %s/s", rf_size_spell(rate).text);
    if (rate > 0 && share < 1) {
        int n_seconds = (int)RF_MIN((1 - share) * total / rate + 1, 359999);
        snprintf(left, sizeof left, ", %d:%02d left", n_seconds / 60, n_seconds % 60);
    }
    snprintf(line, sizeof line, "%3d%% of %s%s%s", (int)(100 * share), rf_size_spell(total).text, speed, left);
    if (p->on_terminal)
        fprintf(stderr, "\r[%-*.*s] %s\033[K", BAR_WIDTH, (int)(share * BAR_WIDTH), "====================", line);
    else
        rf_log("%s", line);
    p->line_open = p->on_terminal;
}

void rf_progress_update(rf_progress *progress)
{
    if (rf_now_ms() - progress->shown_ms >= (progress->on_terminal ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS))
        show(progress);
}

void rf_progress_pause(rf_progress *progress)
{
    if (progress->line_open) {
        show(progress);
        fputc('\n', stderr);
    }
    progress->line_open = false;
}
