/* dot.glsl: the product of a group's codes with a group of the int8 input. The shader must enable
 * GL_EXT_spirv_intrinsics: this declares OpSDot by hand, because older compilers lack GL_EXT_integer_dot_product. */
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);

int dot16(uvec4 a, uvec4 b)
{
    return packed_dot(a.x, b.x, 0) + packed_dot(a.y, b.y, 0) + packed_dot(a.z, b.z, 0) + packed_dot(a.w, b.w, 0);
}

/* `x` is the three vectors of RF_VK_INT8. */
float add_dot(float sum, Group w, uvec4 x[3])
{
    int low = dot16(w.codes[0], x[0]), high = dot16(w.codes[1], x[1]);
    vec4 factors = uintBitsToFloat(x[2]);
    precise float total;
    if (HAS_TWO_SCALES) {
        total = fma(fma(float(low), w.scale.x, float(high) * w.scale.y), factors.x, sum);
        total = fma(w.offset.x, factors.y, fma(w.offset.y, factors.z, total));
    } else {
        total = fma(w.offset.x, factors.w, fma(float(low + high) * w.scale.x, factors.x, sum));
    }
    return total;
}
