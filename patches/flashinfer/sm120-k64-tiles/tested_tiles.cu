// The tiles that the patch adds to FlashInfer. Its own module takes far longer to compile than a
// self-test may take, so the self-test runs the same mainloops from here.

#include "block_scaled_gemm.cuh"

namespace sparkbuild {

SPARKBUILD_GEMM(nvfp4, grouped, cooperative, 128, 128, 64, bf16)
SPARKBUILD_GEMM(nvfp4, grouped, cooperative, 128, 256, 64, bf16)
SPARKBUILD_GEMM(nvfp4, grouped, cooperative, 256, 128, 64, bf16)

}  // namespace sparkbuild
