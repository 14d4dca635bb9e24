/* hadamard.glsl: the orthonormal Walsh-Hadamard transform of each run of `size` in a shared array `values`. */
void hadamard(uint n_values, uint size)
{
    for (uint gap = 1; gap < size; gap *= 2) {
        barrier();
        for (uint pair = THREAD; pair < n_values / 2; pair += THREADS) {
            uint i = 2 * pair - (pair & gap - 1);
            float a = values[i], b = values[i + gap];
            values[i] = (a + b) * 0.70710678;
            values[i + gap] = (a - b) * 0.70710678;
        }
    }
    barrier();
}
