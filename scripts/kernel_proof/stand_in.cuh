// Forced into a kernel's source, this lets SM120 mainloops run on Hopper. They are Hopper's TMA,
// barriers, schedulers and epilogues around a different MMA instruction, so only that is replaced:
// each lane turns its own operands into bf16, which is exact, and multiplies those.

#pragma once
#ifdef __CUDACC__

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "cute/arch/mma_sm120.hpp"
#include "cute/tensor.hpp"

// SM120's own needs cluster launch control.
#define SPARKBUILD_DENSE_SCHEDULER cutlass::gemm::StaticPersistentScheduler

namespace stand_in {

enum Scale { kNone, kE4m3, kExponent };

__device__ inline float e4m3(uint32_t byte) {
  return __half2float(__nv_cvt_fp8_to_halfraw(byte & 0xff, __NV_E4M3));
}

template <int Bits>
__device__ inline float element(uint32_t packed, int index) {
  if constexpr (Bits == 8) return e4m3(packed >> 8 * index);
  uint32_t code = packed >> 4 * index;
  float size = ((0xc8643210u >> 4 * (code & 7)) & 15) * 0.5f;
  return code & 8 ? -size : size;
}

template <Scale Kind>
__device__ inline float scale(uint32_t packed, int holder, int block) {
  if constexpr (Kind == kNone) return 1;
  uint32_t byte = __shfl_sync(~0u, packed, holder) >> 8 * block & 0xff;
  return Kind == kE4m3 ? e4m3(byte) : ldexpf(1, int(byte) - 127);
}

template <int Bits>
__device__ inline uint32_t pair(uint32_t packed, int first, float factor) {
  auto both = __floats2bfloat162_rn(element<Bits>(packed, first) * factor,
                                    element<Bits>(packed, first + 1) * factor);
  return reinterpret_cast<uint32_t&>(both);
}

// Lane 4g + t has rows g and g + 8 of A and column g of B, at the same places along K: the t-th
// quarter of each half. Lanes 4g and 4g + 1 hold those rows' scales, and lane 4g the column's.
template <int Bits, Scale Kind, int ScaleVector>
__device__ __noinline__ float4 multiply(float4 c, uint4 a, uint2 b, uint32_t a_scales,
                                        uint32_t b_scales) {
  constexpr int kPerRegister = 32 / Bits;
  int lane = threadIdx.x % 32, t = lane % 4, holder = lane - t;
  for (int half = 0; half < 2; ++half) {
    int block = (4 * half + t) * kPerRegister / ScaleVector;
    uint32_t upper = half ? a.z : a.x, lower = half ? a.w : a.y, column = half ? b.y : b.x;
    float upper_scale = scale<Kind>(a_scales, holder, block);
    float lower_scale = scale<Kind>(a_scales, holder + 1, block);
    float column_scale = scale<Kind>(b_scales, holder, block);
    // Any order along K will do, so long as A's and B's agree.
    for (int i = 0; i < kPerRegister; i += 4) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
          "{%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
          : "r"(pair<Bits>(upper, i, upper_scale)), "r"(pair<Bits>(lower, i, lower_scale)),
            "r"(pair<Bits>(upper, i + 2, upper_scale)), "r"(pair<Bits>(lower, i + 2, lower_scale)),
            "r"(pair<Bits>(column, i, column_scale)), "r"(pair<Bits>(column, i + 2, column_scale)));
    }
  }
  return c;
}

template <int Bits, Scale Kind, int ScaleVector, class Scales>
struct Mma {
  using DRegisters = float[4];
  using ARegisters = uint32_t[4];
  using BRegisters = uint32_t[2];
  using CRegisters = float[4];
  using SFARegisters = Scales[1];
  using SFBRegisters = Scales[1];

  CUTE_HOST_DEVICE static void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0,
                                   uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1,
                                   float c0, float c1, float c2, float c3, Scales a_scales,
                                   Scales b_scales) {
#ifdef __CUDA_ARCH__
    float4 d = multiply<Bits, Kind, ScaleVector>({c0, c1, c2, c3}, {a0, a1, a2, a3}, {b0, b1},
                                                 a_scales, b_scales);
    d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;
#endif
  }
};

}  // namespace stand_in

namespace cute {

namespace SM120::BLOCKSCALED {

template <>
struct SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>
    : stand_in::Mma<4, stand_in::kE4m3, 16, uint32_t> {};

template <>
struct SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>
    : stand_in::Mma<4, stand_in::kExponent, 32, uint16_t> {};

template <>
struct SM120_16x8x32_TN_VS<float_e4m3_t, float_e4m3_t, float, float_ue8m0_t, 32>
    : stand_in::Mma<8, stand_in::kExponent, 32, uint8_t> {};

}  // namespace SM120::BLOCKSCALED

// The plain FP8 instruction is already fully specialised, so its caller is replaced.
template <class TD, class LD, class TA, class LA, class TB, class LB, class TC, class LC>
CUTE_HOST_DEVICE constexpr void mma_unpack(
    MMA_Traits<SM120_16x8x32_TN<float_e4m3_t, float_e4m3_t, float>> const&, Tensor<TD, LD>& d,
    Tensor<TA, LA> const& a_bytes, Tensor<TB, LB> const& b_bytes, Tensor<TC, LC> const& c) {
  auto a = recast<uint32_t>(a_bytes);
  auto b = recast<uint32_t>(b_bytes);
  stand_in::Mma<8, stand_in::kNone, 32, uint8_t>::fma(d(0), d(1), d(2), d(3), a(0), a(1), a(2),
                                                      a(3), b(0), b(1), c(0), c(1), c(2), c(3), 0, 0);
}

}  // namespace cute

#endif  // __CUDACC__
