#define KERNEL(items) extern "C" __global__ void __launch_bounds__(items)
#define GLOBAL
#define LOCAL __shared__ __align__(16)
#define RESTRICT __restrict__
#define LOAD4(array, first, element) \
  { const float4 all = *(const float4 *)&element; f32 *to = array + first; to[0] = all.x, to[1] = all.y, to[2] = all.z, to[3] = all.w; }
#define STORE4(element, array) { const float4 all = {array[0], array[1], array[2], array[3]}; *(float4 *)&element = all; }
#define GROUP blockIdx.x
#define TURNS(items) 1
#define EACH_ITEM(items) for (int turn = 0, item = threadIdx.x; turn < 1; turn++)
#define LOCAL_BARRIER __syncthreads()
#define GLOBAL_BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define f32_divide(x, y) ((x) / (y))
#define f64_divide f32_divide
#define f32_sqrt sqrt
#define f64_sqrt sqrt
#define f32_pow pow
#define f64_pow pow
#define f32_from_bits(bits) __uint_as_float((u32)(bits))
#define f32_to_bits __float_as_uint
#define f64_from_bits(bits) __longlong_as_double((i64)(bits))
#define f64_to_bits(x) ((u64)__double_as_longlong(x))
__device__ inline float f16_from_bits(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
__device__ inline u16 f16_to_bits(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
__device__ inline float bfloat16_from_bits(u16 bits) { return f32_from_bits((u32)bits << 16); }
__device__ inline u16 bfloat16_to_bits(float x) { u32 bits = f32_to_bits(x); return (x != x ? bits | 0x400000 : bits + (bits >> 16 & 1) + 0x7FFF) >> 16; }
