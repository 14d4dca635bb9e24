/* product_blas.c: the product of a long step: weights are expanded to halves once, for cuBLASLt to multiply. */
#include "backend/cuda/blas.h"
#include "backend/cuda/product.h"

enum {
    SLAB_VALUES = 96 << 20, /* a larger matrix is expanded in parts */
    MIN_OUTPUTS = 128,      /* smaller matrices are not worth two launches each */
};

size_t rf_blas_scratch_bytes(size_t n_padded_values)
{
    return RF_BLAS_WORKSPACE_BYTES + RF_MIN(n_padded_values, (size_t)SLAB_VALUES) * sizeof(uint16_t);
}

bool rf_blas_multiply(rf_card *card, const rf_product *product, const rf_target *target, void *scratch)
{
    const rf_halves *x = &product->x;
    bool raw = product->outcome == RF_RAW;
    size_t out_bytes = raw ? sizeof(uint16_t) : sizeof(float);
    int n_outputs = target->pitch, slab_rows = SLAB_VALUES / x->pitch / 256 * 256;
    if (!card->blas || !slab_rows || n_outputs < MIN_OUTPUTS || n_outputs % 8 || (uintptr_t)target->out % 16)
        return false;
    rf_gemm_shape shape = {x->n_rows, 0, x->pitch, target->pitch, raw, product->outcome == RF_ADD};
    for (int first = 0; first < n_outputs; first += slab_rows) {
        shape.n_outputs = RF_MIN(n_outputs - first, slab_rows);
        if (!rf_blas_accepts(card->blas, &shape))
            return false;
    }

    /* The library cannot scale by row, so what it adds to is brought to each row's scale first. */
    if (shape.adds)
        rf_card_rescale(card, x, target, true);
    uint16_t *slab = (uint16_t *)((char *)scratch + RF_BLAS_WORKSPACE_BYTES);
    for (int first = 0; first < n_outputs; first += slab_rows) {
        shape.n_outputs = RF_MIN(n_outputs - first, slab_rows);
        rf_card_expand(card, slab, &target->weight, first / RF_TILE_ROWS, RF_CEIL_DIV(shape.n_outputs, RF_TILE_ROWS));
        rf_blas_gemm(card, &shape, (char *)target->out + first * out_bytes, x->data, slab, scratch);
    }
    if (!raw)
        rf_card_rescale(card, x, target, false);
    return true;
}
