/* attention_mass.cu: the attention that each token receives from a run's probe rows. */
#include "backend/cuda/attention.cuh"

namespace
{

constexpr int WARPS = 4, THREADS = 32 * WARPS, PROBES = 16 * WARPS;

struct head_list {
    static constexpr int LIMIT = 64;
    int heads[LIMIT];
};

template <int WIDTH> struct tiles {
    char keys[2][RF_TILE_ROWS * WIDTH * 2];
    float mass[WARPS][RF_PAGE_TOKENS];
};

/* Calls use(scores, page) for each page in turn, while the next one loads. */
template <int WIDTH, typename Use>
RF_DEVICE void score_pages(tiles<WIDTH> &shared, const uint32_t (&queries)[WIDTH / 16][4], const rf_kv_pages &kv,
                           const rf_card_run &run, int kv_head, Use use)
{
    int n_pages = RF_CEIL_DIV(run.position + run.n_rows, RF_PAGE_TOKENS);
    auto load = [&](int page) {
        const char *sheet = rf_kv_sheet(kv, run.pages[page], kv_head);
        rf_tile_copy<sizeof shared.keys[0], THREADS>(shared.keys[page % 2], sheet, threadIdx.x);
        rf_copy_commit();
    };
    __syncthreads();
    load(0);
    for (int page = 0; page < n_pages; page++) {
        rf_copy_wait<0>();
        __syncthreads();
        if (page + 1 < n_pages)
            load(page + 1);
        float scores[8][4] = {};
#pragma unroll
        for (int k = 0; k < WIDTH / 16; k++)
#pragma unroll
            for (int n = 0; n < 4; n++)
                rf_mma_nk(scores[2 * n], scores[2 * n + 1], queries[k], shared.keys[page % 2], n, k);
        use(scores, page);
    }
}

RF_DEVICE int columns_before(const rf_card_step &step, int run_index)
{
    int n = 0;
    for (int i = threadIdx.x % 32; i < run_index; i += 32)
        n += step.runs[i].position + step.runs[i].n_rows;
    return __reduce_add_sync(RF_ALL_LANES, n);
}

/* Bound:  reading the keys, twice: once for each softmax's denominator and once for its weights.
 * Layout: a block for each run and head, sixteen probe rows to a warp. Thread i owns token i of every page. */
template <int WIDTH>
__global__ void __launch_bounds__(THREADS)
    sum_mass(rf_tensor out, const rf_attention_job job, const __grid_constant__ head_list list)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *(tiles<WIDTH> *)memory;
    rf_card_run run = job.step.runs[blockIdx.x];
    int head = list.heads[blockIdx.y], n_tokens = run.position + run.n_rows, warp = threadIdx.x / 32;
    float *mass = out.data + (size_t)blockIdx.y * out.n_cols + columns_before(job.step, blockIdx.x);
    rf_await_inputs();
    for (int token = threadIdx.x; token < n_tokens; token += THREADS)
        mass[token] = 0;

    for (int first = run.n_rows - run.n_probe_rows; first < run.n_rows; first += PROBES) {
        rf_query_rows rows;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int wanted = first + 16 * warp + 8 * r + threadIdx.x % 32 / 4, row = min(wanted, run.n_rows - 1);
            rows.query[r] = {(run.first_row + row) * job.n_heads + head, run.position + row + 1, wanted == row};
        }
        uint32_t queries[WIDTH / 16][4];
#pragma unroll
        for (int k = 0; k < WIDTH / 16; k++)
            rows.load(queries[k], job, k);
        score_pages(shared, queries, job.kv, run, head / job.group,
                    [&](float(&scores)[8][4], int page) { rows.weigh(scores, page, job.scale); });

        float factor[2];
#pragma unroll
        for (int r = 0; r < 2; r++)
            factor[r] = __fdividef(rows.query[r].present, rows.total(r) * run.n_probe_rows);
        score_pages(shared, queries, job.kv, run, head / job.group, [&](float(&scores)[8][4], int page) {
            rows.weigh(scores, page, job.scale); /* on the final scale, now that the largest is known */
            float2 columns[8];
#pragma unroll
            for (int n = 0; n < 8; n++)
                columns[n] = {scores[n][0] * factor[0] + scores[n][2] * factor[1],
                              scores[n][1] * factor[0] + scores[n][3] * factor[1]};
            ((float2 *)shared.mass[warp])[threadIdx.x % 32] = rf_column_sums(columns);
            __syncthreads();
            int token = page * RF_PAGE_TOKENS + threadIdx.x;
            if (threadIdx.x < RF_PAGE_TOKENS && token < n_tokens)
                for (int from = 0; from < WARPS; from++)
                    mass[token] += shared.mass[from][threadIdx.x];
        });
    }
}

} // namespace

void rf_cuda_attention_mass(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention, const int *heads)
{
    rf_card *card = rf_card_of(be);
    rf_attention_job job = rf_attention_job_of(card, q, attention);
    for (int first = 0; first < out.n_rows; first += head_list::LIMIT) {
        rf_tensor some = {out.data + (size_t)first * out.n_cols, RF_MIN(out.n_rows - first, head_list::LIMIT),
                          out.n_cols};
        head_list list = {};
        memcpy(list.heads, heads + first, some.n_rows * sizeof(int));
        rf_with_width(job.kv, [&](auto width) {
            rf_launch(card, sum_mass<width()>, dim3(job.step.n_runs, some.n_rows), THREADS, sizeof(tiles<width()>),
                      some, job, list);
        });
    }
}
