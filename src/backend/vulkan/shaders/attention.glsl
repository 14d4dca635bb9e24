/* attention.glsl: which tokens a query sees, and where they are. A span's queries for one key head are numbered by row
 * and then by head. */
#include "kv.glsl"

layout(constant_id = 2) const uint K_TYPE = 0;
layout(constant_id = 3) const uint V_TYPE = 0;
layout(constant_id = 4) const uint QUERIES = 8; /* of a workgroup */

const uint KEY_BYTES = RF_VK_KV_PLANE_BYTES(K_TYPE, HEAD_DIM);
const uint PAIR_BYTES = KEY_BYTES + RF_VK_KV_PLANE_BYTES(V_TYPE, HEAD_DIM);

rf_vk_span span;
uint kv_head;

/* The tokens [x, y) that the span's i-th row sees. */
uvec2 visible_to_row(uint i)
{
    uint next = span.position + i + 1;
    return uvec2(p.window != 0 && next > p.window ? next - p.window : 0,
                 p.is_causal != 0 ? next : span.position + span.n_rows);
}

bool is_within(uint token, uvec2 range)
{
    return token >= range.x && token < range.y;
}

uvec2 keys_of_page(uint page)
{
    return advance(item_address(p.pages, U32(span.pages)[page]), p.page_offset + kv_head * PAIR_BYTES);
}

/* Four values of a query, from `first` on. */
vec4 query4(uint query, uint first)
{
    uint head = kv_head * p.group_size + query % p.group_size, row = span.first_row + query / p.group_size;
    return load4(p.q, (row * p.n_kv_heads * p.group_size + head) * p.head_stride, first, HEAD_DIM);
}

/* A workgroup's share of `attend`: QUERIES queries, and every n_splits-th page of those that they see. */
struct Task {
    uint first_query, n_queries, first_page, first_slot;
    uvec2 tokens;
};

/* The grid is [key heads * splits, spans, tiles]. The last tiles have the most work, so they go first. */
bool find_task(out Task task)
{
    span = Spans(p.spans).at[GROUP_Y];
    kv_head = GROUP_X / p.n_splits;
    uint n_queries = span.n_rows * p.group_size, n_tiles = (n_queries + QUERIES - 1) / QUERIES;
    if (GROUP_Z >= n_tiles)
        return false;
    task.first_query = (n_tiles - 1 - GROUP_Z) * QUERIES;
    task.n_queries = min(QUERIES, n_queries - task.first_query);
    task.tokens.x = visible_to_row(task.first_query / p.group_size).x;
    task.tokens.y = visible_to_row((task.first_query + task.n_queries - 1) / p.group_size).y;
    uint page = task.tokens.x / PAGE_TOKENS; /* a page's split depends only on its position */
    task.first_page = page + (GROUP_X % p.n_splits + p.n_splits - page % p.n_splits) % p.n_splits;
    task.first_slot = GROUP_X * p.n_slots + span.first_row * p.group_size + GROUP_Y * p.slot_padding + task.first_query;
    return true;
}

/* The query at index q of the task. Those past its end repeat the last. */
uint query_of(Task task, uint q)
{
    return task.first_query + min(q, task.n_queries - 1);
}

bool has_page(Task task, uint page)
{
    return page * PAGE_TOKENS < task.tokens.y;
}

/* Slot t of a page, or if the task does not see it, the nearest that it does: the others may be NaN. */
uint readable(Task task, uint page, uint t)
{
    return clamp(page * PAGE_TOKENS + t, task.tokens.x, task.tokens.y - 1) % PAGE_TOKENS;
}
