// The GEMMs that sparkbuild_moe_layer.cu calls. FlashInfer's headers for the two cannot share a unit.

#include "tensorrt_llm/kernels/cutlass_kernels/moe_gemm/moe_gemm_template_dispatch.h"

namespace tensorrt_llm::kernels::cutlass_kernels {
template class MoeGemmRunner<PART_ACTIVATIONS, PART_WEIGHTS, __nv_bfloat16>;
}
