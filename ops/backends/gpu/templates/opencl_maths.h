/* OpenCL lets `pow` be 16 steps off, and a float32 quotient or root 3. These are built on what it rounds correctly. */

#ifdef ROUNDS_DIVISION
#define f32_divide(x, y) ((x) / (y))
#define f32_sqrt sqrt
#else
f32 f32_divide(f32 x, f32 y) {
    const f32 rough = x / y, near = rough + fma(-rough, y, x) / y;
    if (rough == 0 || !isfinite(near)) return rough;
    const f32 rest = fma(-near, y, x), other = nextafter(near, (rest < 0) == (y < 0) ? INFINITY : -INFINITY);
    return fabs(fma(-other, y, x)) < fabs(rest) ? other : near;
}

f32 f32_sqrt(f32 x) {
    if (!(x > 0 && x < INFINITY)) return sqrt(x);
    /* Scaled, so that no remainder underflows. */
    const f32 scale = x < 0x1p-64f ? 0x1p32f : 1, square = x * scale * scale, rough = sqrt(square);
    const f32 near = fma(fma(-rough, rough, square), 0.5f / rough, rough);
    const f32 below = as_float(as_uint(near) - 1), above = as_float(as_uint(near) + 1);
    const f32 root = fma(-below, near, square) <= 0 ? below : fma(-above, near, square) > 0 ? above : near;
    return scale > 1 ? root * 0x1p-32f : root;
}
#endif
#define f64_divide(x, y) ((x) / (y))
#define f64_sqrt sqrt

{# A constant is a pair: its nearest float, and the rest. `f` is a literal's suffix. #}
{% macro power(T, f, ln2, two_thirds, log_terms, exp_terms) %}
/* exp(y * log(x)), in pairs of a float and a `_low` rest. */
{{ T }} {{ T }}_pow({{ T }} x, {{ T }} y) {
    if (x == 0 || !isfinite(x) || !isfinite(y) || (x < 0 && y != trunc(y))) return pow(x, y);
    const {{ T }} ln2 = {{ ln2[0] }}, ln2_low = {{ ln2[1] }};
    const {{ T }} two_thirds = {{ two_thirds[0] }}, two_thirds_low = {{ two_thirds[1] }};
    int exponent;
    {{ T }} m = frexp(fabs(x), &exponent);
    if (m < 0.7071f) m *= 2, exponent--;

    /* log(m) = 2 s + 2/3 s^3 + 2/5 s^5 + ..., where s = (m - 1) / (m + 1). */
    const {{ T }} divisor = m + 1, s = (m - 1) / divisor;
    const {{ T }} s_low = (fma(-s, divisor, m - 1) - s * (m - (divisor - 1))) / divisor;
    const {{ T }} square = s * s, cube = square * s;
    const {{ T }} cube_low = fma(square, s, -cube) + fma(s, s, -square) * s + 3 * square * s_low;
    const {{ T }} term = cube * two_thirds;
    const {{ T }} term_low = fma(cube, two_thirds, -term) + cube * two_thirds_low + cube_low * two_thirds;
    {{ T }} series = 0;
{% for n in range(2 * log_terms - 1, 3, -2) %}
    series = fma(series, square, {{ 2 / n }}{{ f }});
{% endfor %}
    const {{ T }} of_m = 2 * s + term, of_m_low = (2 * s - of_m) + term + 2 * s_low + term_low + cube * square * series;
    const {{ T }} e = exponent, of_e = e * ln2, of_e_low = fma(e, ln2, -of_e) + e * ln2_low;
    const {{ T }} sum = of_e + of_m, sum_low = (of_e - sum) + of_m + of_e_low + of_m_low;
    const {{ T }} logarithm = sum + sum_low, logarithm_low = (sum - logarithm) + sum_low;

    const {{ T }} product = y * logarithm, product_low = fma(y, logarithm, -product) + y * logarithm_low;
    const {{ T }} result_sign = x < 0 && y * 0.5f != trunc(y * 0.5f) ? -1 : 1;
    if (fabs(product) > 1000) return result_sign * (product > 0 ? INFINITY : 0);
    const {{ T }} twos = rint(product * 1.442695f), r = fma(-twos, ln2, product), r_low = product_low - twos * ln2_low;
    series = 1;
{% for n in range(exp_terms, 2, -1) %}
    series = fma(series, r * {{ 1 / n }}{{ f }}, ({{ T }})1);
{% endfor %}
    const {{ T }} head = 1 + r, tail = 0.5f * r * r * series;
    return result_sign * ldexp(head + ((1 - head) + r + tail + r_low * (head + tail)), (int)twos);
}
{% endmacro %}
{{ power("f32", "f", ("0x1.62e43p-1f", "-0x1.05c61p-29f"), ("0x1.555556p-1f", "-0x1.555556p-26f"), 7, 8) }}
{% if float64 %}
{{ power("f64", "", ("0x1.62e42fefa39efp-1", "0x1.abc9e3b39803fp-56"), ("0x1.5555555555555p-1", "0x1.5555555555555p-55"), 13, 14) }}
{% endif %}
