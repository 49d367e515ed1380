/* Whether this CPU has the instructions of the NEEDS_* flags. It is itself compiled for the baseline. */

#if defined(__x86_64__)
#include <cpuid.h>

static int has_all(unsigned found, unsigned needed) { return (found & needed) == needed; }

/* The operating system must also save the wider registers. */
static int system_saves(unsigned state) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, state);
}

static int cpu_runs_target(void) {
    unsigned basic = 0, structured = 0, extended = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, &a, &structured, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    int runs = has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) &&
               has_all(extended, bit_LAHF_LM);
#ifdef NEEDS_AVX2
    runs = runs && has_all(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) && system_saves(0x06) &&
           has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) && has_all(extended, bit_LZCNT);
#endif
#ifdef NEEDS_AVX512F
    runs = runs && system_saves(0xe6) &&
           has_all(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
#endif
#ifdef NEEDS_AVX512_VNNI
    runs = runs && __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(c, bit_AVX512VNNI);
#endif
#ifdef NEEDS_AVX_VNNI
    runs = runs && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has_all(a, bit_AVXVNNI);
#endif
    return runs;
}
#elif defined(__arm__) || defined(NEEDS_ASIMDDP) || defined(NEEDS_V)
#include <sys/auxv.h>

#if defined(__arm__)
static int cpu_runs_target(void) { return (getauxval(AT_HWCAP) & HWCAP_ARM_NEON) != 0; }
#elif defined(__aarch64__)
static int cpu_runs_target(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
static int cpu_runs_target(void) {
    if (!(getauxval(AT_HWCAP) & 1 << ('V' - 'A'))) return 0;
    /* Some kernels say the same of the draft vectors 0.7, where this setting is illegal and so gives no lanes. */
    unsigned long lanes;
    __asm__ volatile(".option push\n.option arch, +v\nvsetvli %0, zero, e8, m1, ta, ma\n.option pop" : "=r"(lanes));
    return lanes >= 16;
}
#endif
#else
/* Every 64-bit Arm has NEON, every RISC-V Linux has rv64gc, and a WebAssembly engine without SIMD loads no module. */
static int cpu_runs_target(void) { return 1; }
#endif
