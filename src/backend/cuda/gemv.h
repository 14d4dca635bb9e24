/* gemv.h: the matmul for a few rows, which covers all of decoding, and the steps that are fused with it.
 *
 * A decode step is bound by memory while a GEMV runs, and by latency between two of them. So the GEMV casts its own
 * input, and applies an FFN's gate or sums its experts before it stores anything. Results are batch-invariant. */
#pragma once

#include "backend/cuda/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RF_MAX_GEMV_ROWS = 64 }; /* taken RF_EXACT_ROWS at a time */

typedef enum {
    RF_GEMV_PLAIN, /* each output is a matmul of its own */

    /* The outputs are the gate and up matrices of a dense FFN or shared expert, then those of the routed experts. The
     * first one's `out` gets activation(gate) * up, as floats: for each of a row's experts, then for the dense part. */
    RF_GEMV_GATED,

    /* The outputs are the down matrices of the shared expert and of the routed ones. The input is the result of
     * RF_GEMV_GATED, and the first one's `out` gets the weighted sum. */
    RF_GEMV_COMBINED,
} rf_gemv_kind;

/* A short step's routing. RF_GEMV_GATED reads the logits, and writes the rest for RF_GEMV_COMBINED. */
typedef struct {
    int n_experts, n_used; /* 0 in a dense matmul */
    bool is_given;         /* the experts and their weights are already there; one of weight 0 is skipped */
    bool unnormalised;
    const float *expert_scales; /* optional */
    const float *logits;        /* [T, E + 1], the last for the shared expert's gate */
    int *experts;               /* [T, n_used] */
    float *expert_weights;      /* [T, n_used] */
} rf_gemv_routes;

typedef struct {
    /* An output that does not exist has a zeroed weight. A routed one's bias has a row for each expert. */
    rf_gpu_matmul matmul;
    rf_gemv_kind kind;
    rf_activation activation, routed_activation;
    rf_gemv_routes routes;

    /* The input is norm(x), unless `matmul.x` has it already cast. Then x has only its shape, and there is no norm. */
    rf_tensor x;
    rf_norm norm;
} rf_gemv;

void rf_gpu_fused_gemv(rf_gpu *gpu, const rf_gemv *gemv);

/* The most that `gemv_input` in rf_gpu grows to. */
size_t rf_gemv_input_bytes(const rf_max_shapes *max_shapes);

/* logits [T, E + 1] = the router's, unless the experts are given, and the shared gate's. */
void rf_gpu_short_router(rf_gpu *gpu, float *logits, rf_tensor x, rf_norm norm, const rf_moe *moe);

#ifdef __cplusplus
}
#endif
