#include "engine/placement_plan.h"

#include "backend/kv_codec.h"
#include "base/log.h"
#include "base/macros.h"

/* What a model keeps when it is short of memory. Experts cost little on the host, since a token reads few of them. But
 * a prefill step streams them all, so it must be long. */
typedef struct {
    int least_whole_context; /* weights go to the host rather than leave less */
    int n_context, streaming_rows;
} shortage_policy;

static const shortage_policy dense_policy = {16384, 32768, 2048}, experts_policy = {32768, 65536, 8192};

enum { MIN_CONTEXT = 2048, MIN_STREAMING_ROWS = 256, MAX_HALVINGS = 5, MAX_HALVINGS_FOR_EXPERTS = 2 };

typedef struct {
    rf_load_plan *plan;
    const rf_memory_estimate *estimate;
    const rf_model_config *model;
    const shortage_policy *policy;
    rf_load_choice choice;
    int n_least_gpus, n_most_gpus;
    rf_kv_type k_types[2], v_types[2]; /* to try, in this order */
    int n_kv_types;
} search;

/* Pinned memory cannot be swapped out, so the rest of the system is left a margin. */
static bool check_host_memory(const rf_load_plan *plan, const rf_memory_estimate *e, rf_error *err)
{
    size_t n_bytes = plan->host_bytes, margin_bytes = e->host_free_bytes / 20;
    if (rf_has_host_matrices(&plan->placement)) {
        margin_bytes = RF_MAX(2 * RF_GIB, e->host_free_bytes / 10);
        if (rf_main_plan(plan)->swaps_scorer && e->swapped_scorer_bytes) /* the difference is about its weights */
            n_bytes += e->scorer_bytes - RF_MIN(e->swapped_scorer_bytes, e->scorer_bytes);
    }
    if (n_bytes + margin_bytes <= e->host_free_bytes)
        return true;
    return rf_fail(
        err, RF_ERR_MEMORY,
        "the model does not fit: %s of weights must stay in host memory, which has %s free and must keep %s. "
        "To fit: close other programs, or lower --context, or use a smaller model or quantisation",
        rf_size_describe(n_bytes).text, rf_size_describe(e->host_free_bytes).text, rf_size_describe(margin_bytes).text);
}

static bool fits_devices(search *s, rf_error *err)
{
    return rf_memory_estimate_plan(s->plan, s->estimate, &s->choice, err);
}

static bool fits(search *s, rf_error *err)
{
    return fits_devices(s, err) && check_host_memory(s->plan, s->estimate, err ? err : &(rf_error){0});
}

static bool may_use(const search *s, const rf_backend *be)
{
    return s->estimate->devices->n == 1 || rf_may_use_gpu(&s->estimate->config->placement, be);
}

/* The first device is the last stage. */
static void use_gpus(search *s, int n_gpus)
{
    rf_backend *const *be = s->estimate->devices->all;
    s->choice.placement.n_stages = n_gpus;
    for (int stage = n_gpus - 1; stage >= 0; be++)
        if (may_use(s, *be))
            s->choice.placement.stages[stage--].be = *be;
}

static void use_kv_type(search *s, int index)
{
    s->choice.k_type = s->k_types[index];
    s->choice.v_type = s->v_types[index];
}

static bool can_quantise_kv(const rf_model_config *model)
{
    for (int layer = 0; layer < model->n_layers; layer++)
        if (rf_layer_spec_of(model, layer).head_dim % RF_KV_BLOCK)
            return false;
    return true;
}

static bool begin_search(search *s, rf_error *err)
{
    const rf_engine_config *config = s->estimate->config;
    const rf_devices *devices = s->estimate->devices;
    s->k_types[0] = config->k_type == RF_KV_AUTO ? RF_KV_F16 : config->k_type;
    s->v_types[0] = config->v_type == RF_KV_AUTO ? RF_KV_F16 : config->v_type;
    s->k_types[1] = s->v_types[1] = RF_KV_Q8_0;
    s->n_kv_types = config->k_type == RF_KV_AUTO && config->v_type == RF_KV_AUTO && can_quantise_kv(s->model) ? 2 : 1;
    s->choice.n_context = config->n_context;

    for (int i = 0; i < devices->n; i++)
        s->n_most_gpus += may_use(s, devices->all[i]);
    if (!s->n_most_gpus)
        return rf_fail(err, RF_ERR_INPUT, "--tensor-split gives no share to a GPU that riffle can use; leave it out");
    if (!rf_has_shares(&config->placement))
        s->n_most_gpus = RF_MIN(s->n_most_gpus, rf_count_most_stages(s->estimate->model));
    s->n_least_gpus = rf_has_shares(&config->placement) ? s->n_most_gpus : 1;
    return true;
}

/* The embedding tables are on the device only if the memory is not missed. */
static bool find_roomy(search *s)
{
    rf_placement *placement = &s->choice.placement;
    if (s->n_least_gpus > 1 || rf_has_host_matrices(placement))
        return false;
    use_gpus(s, 1);
    use_kv_type(s, 0);
    placement->host = NULL;
    if (!fits(s, NULL) || !rf_main_plan(s->plan)->is_roomy)
        return false;
    return s->choice.n_context || rf_main_plan(s->plan)->n_context == s->model->n_context;
}

static bool has_use_for_host(const search *s)
{
    const rf_weight_sizes *sizes = s->estimate->on_device;
    bool frees_memory = (sizes->head || sizes->tables) && !s->estimate->devices->all[0]->shares_host_memory;
    return frees_memory || s->choice.placement.n_stages > 1 || rf_has_host_matrices(&s->choice.placement);
}

static void choose(search *s, int kv_index, int n_gpus)
{
    use_kv_type(s, kv_index);
    use_gpus(s, n_gpus);
    s->choice.placement.host = has_use_for_host(s) ? s->estimate->devices->host : NULL;
}

static bool find_wanted_context(search *s)
{
    if (find_roomy(s))
        return true;
    for (int kv = 0; kv < s->n_kv_types; kv++)
        for (int n_gpus = s->n_least_gpus; n_gpus <= s->n_most_gpus; n_gpus++) {
            choose(s, kv, n_gpus);
            if (fits(s, NULL) && s->plan->has_wanted_context && !rf_main_plan(s->plan)->is_tight)
                return true;
        }
    return false;
}

/* How many of a layer's experts, or parts of its FFN, can go to the host. */
static int count_shares(const search *s)
{
    if (s->model->n_experts)
        return s->model->n_experts - 1;
    return s->estimate->on_device->has_rotations ? 0 : RF_FFN_PARTS - 1;
}

/* The amounts from 1 up move one more of those in each layer, and then one more layer. */
static void move_to_host(search *s, int amount)
{
    rf_placement *placement = &s->choice.placement;
    int n_shares = RF_MIN(amount, count_shares(s));
    placement->host = s->estimate->devices->host;
    placement->n_host_experts = s->model->n_experts ? n_shares : 0;
    placement->n_host_ffn_parts = s->model->n_experts ? 0 : n_shares;
    placement->n_host_layers = amount - n_shares;
}

static bool find_least_amount(search *s, int most)
{
    move_to_host(s, most);
    if (!most || !fits_devices(s, NULL))
        return false;
    for (int least = 1; least < most;) {
        int middle = (least + most) / 2;
        move_to_host(s, middle);
        if (fits_devices(s, NULL))
            most = middle;
        else
            least = middle + 1;
    }
    move_to_host(s, most);
    return fits_devices(s, NULL);
}

static void halve_step(search *s, int n_halvings)
{
    s->choice.streaming_rows = RF_MAX(s->policy->streaming_rows >> n_halvings, MIN_STREAMING_ROWS);
}

static void halve_step_and_context(search *s, int n_halvings)
{
    halve_step(s, n_halvings);
    if (!s->estimate->config->n_context)
        s->choice.n_context = RF_MAX(s->policy->n_context >> n_halvings, MIN_CONTEXT);
}

/* A shorter step and context come before whole layers of a mixture of experts, and after those of a dense model. */
static bool find_with_host(search *s, rf_error *err)
{
    int n_shares = count_shares(s), n_early_halvings = s->model->n_experts ? MAX_HALVINGS_FOR_EXPERTS : 0;
    for (int n_halvings = 0; n_halvings <= n_early_halvings; n_halvings++) {
        halve_step_and_context(s, n_halvings);
        if (find_least_amount(s, n_shares) && check_host_memory(s->plan, s->estimate, err))
            return true;
    }
    for (int n_halvings = n_early_halvings; n_halvings <= MAX_HALVINGS; n_halvings++) {
        halve_step_and_context(s, n_halvings);
        if (find_least_amount(s, n_shares + s->model->n_layers) && check_host_memory(s->plan, s->estimate, err))
            return true;
    }
    return fits(s, err);
}

static bool can_use_host(const search *s)
{
    const rf_backend *be = s->estimate->devices->all[0];
    return s->estimate->devices->host && !be->shares_host_memory && (!s->model->n_experts || be->route);
}

static bool plan_freely(search *s, rf_error *err)
{
    if (find_wanted_context(s))
        return true;
    choose(s, s->n_kv_types - 1, s->n_most_gpus);
    if (!can_use_host(s))
        return fits(s, err);
    rf_load_choice whole = s->choice;
    int n_least = s->choice.n_context ? 0 : RF_MIN(s->policy->least_whole_context, s->model->n_context);
    if (fits(s, NULL) && rf_main_plan(s->plan)->n_context >= n_least)
        return true;
    if (find_with_host(s, err))
        return true;
    s->choice = whole;
    return fits(s, NULL);
}

/* Returns whether the flags say what is on the host. */
static bool follow_flags(search *s)
{
    const rf_placement_config *config = &s->estimate->config->placement;
    rf_placement *placement = &s->choice.placement;
    int n_layers = s->model->n_layers;
    if (!can_use_host(s))
        return false;
    if (s->model->n_experts > 1)
        placement->n_host_moe_layers = config->has_cpu_moe ? n_layers : RF_MIN(config->n_cpu_moe_layers, n_layers);
    if (config->has_gpu_layers) {
        placement->n_host_layers = RF_MIN(RF_MAX(n_layers + 1 - config->n_gpu_layers, 0), n_layers);
        placement->head_on_host = config->n_gpu_layers == 0;
    }
    return config->has_gpu_layers || placement->n_host_moe_layers;
}

static bool plan_as_told(search *s, rf_error *err)
{
    int n_least = s->choice.n_context ? 0 : RF_MIN(s->policy->least_whole_context, s->model->n_context);
    int max_halvings = rf_has_host_matrices(&s->choice.placement) ? MAX_HALVINGS : 0;
    for (int n_halvings = 0; n_halvings <= max_halvings; n_halvings++) {
        if (max_halvings)
            halve_step(s, n_halvings);
        if (find_wanted_context(s))
            return true;
        choose(s, s->n_kv_types - 1, s->n_most_gpus);
        if (fits(s, err) && (rf_main_plan(s->plan)->n_context >= n_least || n_halvings == max_halvings))
            return true;
    }
    rf_error cause = *err;
    return rf_fail(err, cause.code,
                   "%.800s. Without -ngl, --cpu-moe and --n-cpu-moe, riffle moves to the host what it must",
                   cause.message);
}

bool rf_placement_plan(rf_load_plan *plan, const rf_memory_estimate *estimate, rf_error *err)
{
    const rf_model_config *model = &estimate->model->config;
    search s = {plan, estimate, model, .policy = model->n_experts ? &experts_policy : &dense_policy};
    if (!begin_search(&s, err))
        return false;
    return follow_flags(&s) ? plan_as_told(&s, err) : plan_freely(&s, err);
}

/* A draft head saves most when weights are on the host. A draft model is not worth the layers that it displaces, nor,
 * beside a head, any of the wanted context. */
static bool is_worth_its_proposers(const rf_load_plan *plan, const rf_proposers *proposers)
{
    int n_least = RF_MIN(rf_proposers_min_context(proposers), proposers->target->config.n_context);
    bool has_head = proposers->target->draft_heads[RF_HEAD_MTP] || proposers->target->draft_heads[RF_HEAD_DFLASH];
    if (rf_has_host_matrices(&plan->placement) || (has_head && proposers->draft_model && !plan->has_wanted_context))
        return !proposers->draft_model || n_least <= 0;
    return proposers->config->n_context || rf_main_plan(plan)->n_context >= n_least;
}

bool rf_plan_with_proposers(rf_load_plan *plan, rf_memory_estimate estimate, rf_proposers *proposers, rf_error *err)
{
    for (;;) {
        rf_weight_sizes sizes[2];
        rf_memory_estimate_weigh(&estimate, sizes);
        estimate.draft_bytes = rf_proposers_bytes(proposers, estimate.devices->all[0]);
        if (rf_placement_plan(plan, &estimate, err) && is_worth_its_proposers(plan, proposers))
            return true;
        if (rf_proposers_min_context(proposers) < 0)
            return false;
        rf_proposers_drop_one(proposers);
    }
}

static void log_host(const rf_load_plan *plan, const rf_model_config *config)
{
    const rf_placement *placement = &plan->placement;
    rf_buf parts = {0};
    if (placement->n_host_layers)
        rf_buf_printf(&parts, "%d of %d layers, ", placement->n_host_layers, config->n_layers);
    if (placement->n_host_moe_layers)
        rf_buf_printf(&parts, "the experts of %d layers, ", placement->n_host_moe_layers);
    if (placement->n_host_experts)
        rf_buf_printf(&parts, "%d of each layer's %d experts, ", placement->n_host_experts, config->n_experts);
    if (placement->n_host_ffn_parts)
        rf_buf_printf(&parts, "%d%% of each FFN, ", 100 * placement->n_host_ffn_parts / RF_FFN_PARTS);
    if (placement->head_on_host)
        rf_buf_puts(&parts, "the output head, ");
    rf_log("in host memory (%s): %sthe embedding = %s", placement->host->device, rf_buf_str(&parts).p,
           rf_size_describe(plan->host_bytes).text);
    rf_buf_free(&parts);
}

void rf_load_plan_log(const rf_load_plan *plan, const rf_model *model, const rf_engine_config *config)
{
    const rf_placement *placement = &plan->placement;
    for (int stage = 0, first_layer = 0; stage < placement->n_stages; stage++) {
        const rf_backend *be = placement->stages[stage].be;
        int end_layer = placement->stages[stage].end_layer;
        if (placement->n_stages == 1)
            rf_log("%s on %s (%s)", model->name, be->name, be->device);
        else
            rf_log("layers %d to %d of %s on %s %d (%s)", first_layer, end_layer - 1, model->name, be->name,
                   be->gpu_index, be->device);
        rf_buf sum = {0};
        rf_memory_plan_describe(&sum, &plan->stages[stage]);
        rf_log("memory at most: %s", rf_buf_str(&sum).p);
        rf_buf_free(&sum);
        first_layer = end_layer;
    }
    if (placement->host)
        log_host(plan, &model->config);
    if (config->k_type == RF_KV_AUTO && plan->layout.k_type != RF_KV_F16)
        rf_log("the KV cache is q8_0, to leave more memory for the context and the weights; -ctk f16 keeps it in f16, "
               "which prompts that were stored in f16 need");
}

bool rf_place_alone(rf_load_plan *plan, rf_model *model, const rf_devices *devices, const rf_engine_config *config,
                    int n_tokens, size_t draft_bytes, rf_error *err)
{
    rf_weight_sizes sizes[2];
    rf_engine_config alone = *config;
    alone.n_context = n_tokens;
    alone.n_parallel = 1;
    rf_memory_estimate estimate = {devices, &alone, model, .draft_bytes = draft_bytes};
    rf_memory_estimate_weigh(&estimate, sizes);
    rf_memory_estimate_measure(&estimate);
    if (!rf_placement_plan(plan, &estimate, err))
        return false;
    if (plan->placement.host || plan->layout.k_type != RF_KV_F16)
        rf_load_plan_log(plan, model, config);
    return rf_model_place(model, rf_main_backend(plan), plan->placement, err);
}
