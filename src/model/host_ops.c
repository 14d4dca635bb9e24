/* host_ops.c: the dense operations, for weights that may be on the host. The rows go to the CPU and come back. */
#include "model/host_weights.h"

float *rf_host_rows(rf_host_weights *host, size_t n_floats)
{
    return !host->error.code && rf_array_reserve(&host->rows, n_floats, &host->error) ? host->rows.items : NULL;
}

static size_t count_floats(rf_tensor x)
{
    return (size_t)x.n_rows * x.n_cols;
}

/* The host's counterpart of `x`, at `*memory`, which moves on. */
static rf_tensor take_like(float **memory, rf_tensor x)
{
    x.data = *memory;
    *memory += count_floats(x);
    return x;
}

static rf_tensor download(const rf_stage_pass *pass, float **memory, rf_tensor x)
{
    rf_tensor copy = take_like(memory, x);
    pass->be->download(pass->be, copy.data, x.data, rf_bytes_of(x));
    return copy;
}

static void upload(const rf_stage_pass *pass, rf_tensor to, rf_tensor copy)
{
    pass->be->upload(pass->be, to.data, copy.data, rf_bytes_of(to));
}

static rf_norm host_norm(const rf_stage_pass *pass, rf_norm norm)
{
    return (rf_norm){rf_host_vector(pass->weights, pass->stage, norm.weight), norm.eps};
}

static rf_linear host_linear(const rf_stage_pass *pass, rf_linear linear)
{
    linear.bias = rf_host_vector(pass->weights, pass->stage, linear.bias);
    return linear;
}

void rf_stage_embed(const rf_stage_pass *pass, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    if (!table->on_host) {
        pass->be->embed(pass->be, out, table, ids, scale);
        return;
    }
    enum { MOST_FLOATS = 2 << 20 }; /* a part of this size is uploaded while the next is decoded */
    rf_host_weights *host = pass->weights->host;
    int part_rows = RF_MIN(RF_MAX(MOST_FLOATS / out.n_cols, 1), out.n_rows);
    float *memory = rf_host_rows(host, (size_t)part_rows * out.n_cols);
    for (int first = 0; memory && first < out.n_rows; first += part_rows) {
        rf_tensor part = {memory, RF_MIN(part_rows, out.n_rows - first), out.n_cols};
        host->cpu->embed(host->cpu, part, table, ids + first, scale);
        upload(pass, rf_rows_of(out, first, part.n_rows), part);
    }
}

static void project_on_host(const rf_stage_pass *pass, const rf_projection *to, int n, rf_tensor x, rf_norm norm)
{
    rf_host_weights *host = pass->weights->host;
    size_t n_floats = count_floats(x);
    for (int i = 0; i < n; i++)
        n_floats += count_floats(to[i].out);
    float *memory = rf_host_rows(host, n_floats);
    if (!memory)
        return;
    rf_projection copies[RF_MAX_PROJECTIONS];
    for (int i = 0; i < n; i++)
        copies[i] = (rf_projection){take_like(&memory, to[i].out), host_linear(pass, to[i].linear)};
    host->cpu->linear(host->cpu, copies, n, download(pass, &memory, x), host_norm(pass, norm));
    for (int i = 0; i < n; i++)
        upload(pass, to[i].out, copies[i].out);
}

void rf_stage_linear(const rf_stage_pass *pass, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    rf_projection resident[RF_MAX_PROJECTIONS], on_host[RF_MAX_PROJECTIONS];
    int n_resident = 0, n_on_host = 0;
    for (int i = 0; i < n_projections; i++)
        if (to[i].linear.weight->on_host)
            on_host[n_on_host++] = to[i];
        else
            resident[n_resident++] = to[i];
    if (n_resident)
        pass->be->linear(pass->be, resident, n_resident, x, norm);
    if (n_on_host)
        project_on_host(pass, on_host, n_on_host, x, norm);
}

void rf_stage_linear_add(const rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_linear linear)
{
    if (!linear.weight->on_host) {
        pass->be->linear_add(pass->be, x, h, linear);
        return;
    }
    rf_host_weights *host = pass->weights->host;
    float *memory = rf_host_rows(host, count_floats(x) + count_floats(h));
    if (!memory)
        return;
    rf_tensor sum = download(pass, &memory, x);
    host->cpu->linear_add(host->cpu, sum, download(pass, &memory, h), host_linear(pass, linear));
    upload(pass, x, sum);
}

/* Both shares read h, which the first changes if it is x, so the second reads a copy. */
static void run_streamed_neurons(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer)
{
    rf_backend *be = pass->be;
    const rf_host_block *block = layer->host_blocks[RF_HOST_NEURONS];
    rf_tensor copy = {pass->exchange, h.n_rows, h.n_cols};
    rf_layer streamed = *layer;
    streamed.ffn.overwrite = false;
    if (!rf_stream_block(pass, block, &streamed))
        return;
    be->copy(be, copy.data, h.data, rf_bytes_of(h));
    be->feed_forward(be, x, h, norm, &layer->ffn);
    be->feed_forward(be, x, copy, norm, &streamed.ffn);
    rf_release_streamed(pass, block, &streamed);
}

/* The GPU's share is only queued, so it runs while the CPU computes its own. */
static void run_split_neurons(const rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer)
{
    rf_backend *be = pass->be;
    rf_host_weights *host = pass->weights->host;
    float *memory = rf_host_rows(host, count_floats(x) + count_floats(h));
    if (!memory)
        return;
    rf_tensor in = download(pass, &memory, h), out = take_like(&memory, x);
    be->feed_forward(be, x, h, norm, &layer->ffn);

    rf_layer on_host = rf_layer_with_block(layer, RF_HOST_NEURONS);
    rf_tensor uploaded = {pass->exchange, x.n_rows, x.n_cols};
    on_host.ffn.overwrite = true;
    host->cpu->feed_forward(host->cpu, out, in, host_norm(pass, norm), &on_host.ffn);
    upload(pass, uploaded, out);
    be->add(be, x, uploaded, (rf_norm){0}, NULL);
}

void rf_stage_feed_forward(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer)
{
    const rf_ffn *ffn = &layer->ffn;
    if (layer->host_blocks[RF_HOST_NEURONS]) {
        if (pass->streams[RF_HOST_NEURONS])
            run_streamed_neurons(pass, x, h, norm, layer);
        else
            run_split_neurons(pass, x, h, norm, layer);
        return;
    }
    if (!ffn->down->on_host) {
        pass->be->feed_forward(pass->be, x, h, norm, ffn);
        return;
    }
    rf_host_weights *host = pass->weights->host;
    float *memory = rf_host_rows(host, count_floats(x) + count_floats(h));
    if (!memory)
        return;
    rf_tensor in = download(pass, &memory, h), out = in;
    if (x.data != h.data)
        out = ffn->overwrite ? take_like(&memory, x) : download(pass, &memory, x);
    host->cpu->feed_forward(host->cpu, out, in, host_norm(pass, norm), ffn);
    upload(pass, x, out);
}

bool rf_stage_finish(const rf_stage_pass *pass, rf_error *err)
{
    rf_host_weights *host = pass->weights->host;
    bool ok = pass->be->finish(pass->be, err);
    if (!host)
        return ok;
    host->cpu->finish(host->cpu, &host->error);
    if (ok && host->error.code) {
        *err = host->error;
        ok = false;
    }
    host->error.code = RF_OK;
    return ok;
}
