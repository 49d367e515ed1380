/* Whether this CPU has the instructions of the NEEDS_* flags. It is itself compiled for the baseline. */

static inline int has_all(unsigned long found, unsigned long needed) { return (found & needed) == needed; }

#if defined(__x86_64__)
#include <cpuid.h>

/* The operating system must also save the wider registers. */
static int system_saves(unsigned state) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, state);
}

/* Linux kills a process that uses tiles before it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). */
static int system_allows_tiles(void) {
    long status = -1;
#ifdef __linux__
    __asm__ volatile("syscall" : "=a"(status) : "a"(158), "D"(0x1023), "S"(18) : "rcx", "r11", "memory");
#endif
    return status == 0;
}

static int cpu_has(unsigned needs) {
    unsigned basic = 0, extended = 0, leaf7_b = 0, leaf7_c = 0, leaf7_d = 0, leaf7_1_a = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    if (__get_cpuid_count(7, 0, &a, &leaf7_b, &leaf7_c, &leaf7_d) && a) __get_cpuid_count(7, 1, &leaf7_1_a, &b, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    int runs = has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) &&
               has_all(extended, bit_LAHF_LM);
    if (needs & NEEDS_AVX2)
        runs = runs && has_all(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) && system_saves(0x06) &&
               has_all(leaf7_b, bit_AVX2 | bit_BMI | bit_BMI2) && has_all(extended, bit_LZCNT);
    if (needs & NEEDS_AVX512F)
        runs = runs && system_saves(0xe6) &&
               has_all(leaf7_b, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
    if (needs & NEEDS_AVX_VNNI) runs = runs && has_all(leaf7_1_a, bit_AVXVNNI);
    if (needs & NEEDS_AVX512_VNNI) runs = runs && has_all(leaf7_c, bit_AVX512VNNI);
    if (needs & NEEDS_AVX512_BF16) runs = runs && has_all(leaf7_1_a, bit_AVX512BF16);
    if (needs & NEEDS_AMX_TILE)
        runs = runs && has_all(leaf7_d, bit_AMXTILE | bit_AMXINT8 | bit_AMXBF16) && system_saves(0x60000) &&
               system_allows_tiles();
    return runs;
}
#elif defined(__linux__)
#include <sys/auxv.h>

#if defined(__arm__)
static int cpu_has(unsigned needs) { return !(needs & NEEDS_NEON) || has_all(getauxval(AT_HWCAP), HWCAP_ARM_NEON); }
#elif defined(__aarch64__)
/* Linux's HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which glibc 2.28 does not all name. */
enum { DOT_PRODUCTS = 1 << 20, INT8_MATRICES = 1 << 13, BFLOAT16 = 1 << 14 };

static int cpu_has(unsigned needs) {
    return (!(needs & NEEDS_ASIMDDP) || has_all(getauxval(AT_HWCAP), DOT_PRODUCTS)) &&
           (!(needs & NEEDS_I8MM) || has_all(getauxval(AT_HWCAP2), INT8_MATRICES | BFLOAT16));
}
#else
static int cpu_has(unsigned needs) {
    if (!(needs & NEEDS_V)) return 1;
    if (!has_all(getauxval(AT_HWCAP), 1 << ('V' - 'A'))) return 0;
    /* Some kernels say the same of the draft vectors 0.7, where this setting is illegal and so gives no lanes. */
    unsigned long lanes;
    __asm__ volatile(".option push\n.option arch, +v\nvsetvli %0, zero, e8, m1, ta, ma\n.option pop" : "=r"(lanes));
    return lanes >= 16;
}
#endif
#else
/* Every Apple CPU has what its target needs, and a WebAssembly engine without SIMD loads no module. */
static int cpu_has(unsigned needs) { return !needs; }
#endif
