#pragma OPENCL FP_CONTRACT OFF
/* The host defines MAX_ITEMS. Where a kernel has more items than that, each work-item takes several in turn. */
#define SIZE(items) ((items) < MAX_ITEMS ? (items) : MAX_ITEMS)
#define TURNS(items) ((items) / SIZE(items))
#define EACH_ITEM(items) for (int turn = 0, item = get_local_id(0); turn < TURNS(items); turn++, item += SIZE(items))
#define KERNEL(items) __kernel __attribute__((reqd_work_group_size(SIZE(items), 1, 1))) void
#define GLOBAL __global
#define LOCAL __local __attribute__((aligned(16)))
#define RESTRICT restrict
#define LOAD4(array, first, element) vstore4(vload4(0, &element), 0, array + first)
#define STORE4(element, array) vstore4(vload4(0, array), 0, &element)
#define GROUP get_group_id(0)
#define LOCAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#ifndef UNROLL
#define UNROLL _Pragma("unroll")
#endif

typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef float f32;

#define f32_from_bits(bits) as_float((uint)(bits))
#define f32_to_bits as_uint
{% if float64 %}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define f64_from_bits(bits) as_double((ulong)(bits))
#define f64_to_bits as_ulong
{% endif %}
float f16_from_bits(ushort bits) { return vload_half(0, (const half *)&bits); }
ushort f16_to_bits(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
float bfloat16_from_bits(ushort bits) { return f32_from_bits((uint)bits << 16); }
ushort bfloat16_to_bits(float x) { uint bits = f32_to_bits(x); return (x != x ? bits | 0x400000 : bits + (bits >> 16 & 1) + 0x7FFF) >> 16; }

{% include "opencl_maths.h" %}
