#include "engine/upstream/framing.h"

#include "base/macros.h"
#include "engine/upstream/refusal.h"

enum { MAX_REPLY_MIB = 256 };

static bool fail_not_json(rf_error *err)
{
    return rf_fail_gateway(err, "the upstream's reply is not JSON; check that --upstream is the /v1 of an OpenAI API");
}

/* Hands over `data`. If that is not an object, it is an error only if no more can follow. */
static bool deliver(rf_framing *f, bool is_complete, rf_error *err)
{
    rf_str data = rf_str_trim(rf_buf_str(&f->data));
    f->is_done = rf_str_is(data, "[DONE]");
    json_t *object = rf_json_parse(data, &(rf_error){0});
    bool is_object = json_is_object(object), ok = !is_object || f->take(f->context, object, f->is_whole, err);
    json_decref(object);
    if (!is_object && data.n && !f->is_done)
        return !is_complete || fail_not_json(err);
    f->n_objects += is_object;
    rf_buf_truncate(&f->data, 0);
    return ok;
}

/* An event of one line, as nearly all are, does not wait for the blank line after it. */
static bool read_line(rf_framing *f, rf_str line, rf_error *err)
{
    bool is_first = !f->data.n;
    if (!rf_str_trim(line).n)
        return is_first || deliver(f, true, err);
    if (rf_str_starts(line, "error:")) /* older versions of llama-server */
        rf_buf_printf(&f->data, "{\"error\":%.*s}", RF_STR_ARG(rf_str_from(line, 6)));
    else if (rf_str_starts(line, "data:"))
        rf_buf_put(&f->data, rf_str_from(line, 5));
    else
        return true;
    return rf_buf_check(&f->data, err) && (!is_first || deliver(f, false, err));
}

bool rf_framing_push(rf_framing *f, rf_str bytes, rf_error *err)
{
    if ((f->n_bytes += bytes.n) > MAX_REPLY_MIB * RF_MIB)
        return rf_fail_gateway(err, "the upstream's reply is over %d MiB; ask for fewer tokens", MAX_REPLY_MIB);
    if (!f->is_whole && !f->is_events && rf_str_trim(bytes).n) {
        f->is_whole = *rf_str_trim(bytes).p == '{';
        f->is_events = !f->is_whole;
    }
    rf_buf *buf = f->is_whole ? &f->data : &f->unread;
    size_t start = 0, from = buf->n;
    rf_buf_put(buf, bytes);
    if (!rf_buf_check(buf, err))
        return false;
    rf_str unread = rf_buf_str(buf);
    for (size_t end; f->is_events && !f->is_done && (end = rf_str_find(unread, RF_STR("\n"), from)) != RF_NOT_FOUND;) {
        if (!read_line(f, rf_str_slice(unread, start, end + 1), err))
            return false;
        start = from = end + 1;
    }
    if (start)
        rf_buf_consume(buf, start);
    return true;
}

/* A last line that is not whole is where the stream was cut, which the caller finds out by what it lacks. */
bool rf_framing_end(rf_framing *f, rf_error *err)
{
    bool ok = f->is_done || (f->is_whole ? deliver(f, true, err) : read_line(f, rf_buf_str(&f->unread), err));
    return ok && (f->n_objects || fail_not_json(err));
}

void rf_framing_free(rf_framing *f)
{
    rf_buf_free(&f->unread);
    rf_buf_free(&f->data);
}
