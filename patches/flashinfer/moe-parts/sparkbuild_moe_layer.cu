// FlashInfer's MoE module for one pair of number formats, with bf16 output. PART_ACTIVATIONS and
// PART_WEIGHTS name the pair.
//
// FlashInfer's binding can make a runner for each of some thirty combinations, and each runner
// brings its kernels. Here the binding is compiled unchanged, with a stand-in for the other runners.

#include <tvm/ffi/error.h>

#include "fused_moe/cutlass_backend/cutlass_fused_moe_kernels.cuh"

namespace tensorrt_llm::kernels::cutlass_kernels {

struct Refusal {
  // sparkbuild_moe.py answers this by loading the whole module.
  Refusal() { TVM_FFI_THROW(RuntimeError) << "this part of the module has other kernels"; }
};

// The second base is never constructed. It spares us writing out the whole interface.
struct LeftOut : Refusal, CutlassMoeFCRunner<PART_ACTIVATIONS, PART_WEIGHTS, __nv_bfloat16> {};

template <class Activations, class Weights, class Output = Activations, class Input = Activations,
          class Backbone = Output, bool kMx = false,
          Sm90Wfp4Afp8ScaleMode kHopperMode = Sm90Wfp4Afp8ScaleMode::kDisabled>
using RunnerIfKept = std::conditional_t<
    std::is_same_v<Activations, PART_ACTIVATIONS> && std::is_same_v<Weights, PART_WEIGHTS> &&
        std::is_same_v<Output, __nv_bfloat16> && !kMx &&
        kHopperMode == Sm90Wfp4Afp8ScaleMode::kDisabled,
    CutlassMoeFCRunner<Activations, Weights, Output, Input, Backbone, kMx, kHopperMode>, LeftOut>;

}  // namespace tensorrt_llm::kernels::cutlass_kernels

#define CutlassMoeFCRunner RunnerIfKept
#include "fused_moe/cutlass_backend/flashinfer_cutlass_fused_moe_binding.cu"
