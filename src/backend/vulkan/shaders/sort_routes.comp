/* sort_routes.comp: sorts the routes by expert, in one workgroup, and divides each expert's into batches for
 * matmul.comp. Their order within an expert varies from run to run, which changes no result. */
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_memory_scope_semantics : require
#define PARAMS rf_vk_experts_params
#include "common.glsl"

shared uint counts[1024], cursors[1024], n_filled;

/* A plain atomicAdd has device scope, which needs a further feature once the Vulkan memory model is enabled. */
#define increment(counter) atomicAdd(counter, 1u, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed)

void main()
{
    for (uint e = THREAD; e < p.n_experts; e += THREADS)
        counts[e] = 0;
    barrier();
    for (uint route = THREAD; route < p.n_routes; route += THREADS)
        if (F32(p.route_weights)[route] != 0)
            increment(counts[U32(p.routes)[route]]);
    barrier();
    for (uint e = THREAD; e < p.n_experts; e += THREADS) {
        uint start = 0, batch = 0;
        for (uint earlier = 0; earlier < e; earlier++) {
            start += counts[earlier];
            batch += (counts[earlier] + p.batch_rows - 1) / p.batch_rows;
        }
        cursors[e] = start;
        for (uint first = start; first < start + counts[e]; first += p.batch_rows)
            U32X4(p.batches)[batch++] = uvec4(e, first, start + counts[e], 0);
        if (e == p.n_experts - 1)
            n_filled = batch;
    }
    barrier();
    for (uint batch = n_filled + THREAD; batch < p.n_batches; batch += THREADS)
        U32X4(p.batches)[batch] = uvec4(0);
    for (uint route = THREAD; route < p.n_routes; route += THREADS)
        if (F32(p.route_weights)[route] != 0)
            U32(p.sorted)[increment(cursors[U32(p.routes)[route]])] = route;
}
