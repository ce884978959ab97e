// With the stand-in for SM120's MMA, this lets FlashInfer's whole MoE layer run on Hopper.

#pragma once
#include "../kernel_proof/stand_in.cuh"

#ifdef __CUDACC__
#include <cuda_fp4.h>

namespace stand_in {

// Where the GPU lacks the instruction, CUDA's own header converts in software.
template <class Element, int Count>
__device__ inline uint64_t to_fp4(Element (&array)[Count]) {
  float const* values = reinterpret_cast<float const*>(array);
  uint64_t packed = 0;
  for (int i = 0; i < sizeof(array) / sizeof(float2); ++i) {
    float2 pair = {values[2 * i], values[2 * i + 1]};
    packed |= uint64_t(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)) << 8 * i;
  }
  return packed;
}

}  // namespace stand_in
#endif
