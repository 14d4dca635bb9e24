#include "base/white_space.h"

#include <utf8proc.h>

#include "base/macros.h"
#include "base/utf8.h"

bool rf_is_white_space(int32_t c)
{
    if (c < 0x80)
        return rf_is_space((char)c);
    utf8proc_category_t category = utf8proc_category(c);
    return c == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

rf_str rf_trim_white_space(rf_str text)
{
    size_t start = text.n, end = 0;
    for (size_t at = 0, next = 0; at < text.n; at = next)
        if (!rf_is_white_space(rf_utf8_next(text, &next))) {
            start = RF_MIN(start, at);
            end = next;
        }
    return rf_str_slice(text, RF_MIN(start, end), end);
}
