// The self-test's C interface on FlashInfer's own K=64 kernels, reached as its autotuner reaches
// them: from its list of candidates, through its dispatch. OUT, FUSION and SWAP choose the variant.

#include <numeric>
#include <string>

#include "block_scaled_gemm.cuh"
#include "tensorrt_llm/kernels/cutlass_kernels/moe_gemm/moe_gemm_template_dispatch_tma_ws.h"

using Input = tensorrt_llm::kernels::cutlass_kernels::TmaWarpSpecializedGroupedGemmInput;
using Config = tensorrt_llm::cutlass_extensions::CutlassGemmConfig;

// Only the variant's generated kernels are linked, and they come first. This stands for the rest.
namespace tensorrt_llm::kernels::cutlass_kernels_oss {
template <class, class, class, class, class, class, Input::EpilogueFusion, class, class, bool, bool,
          bool, bool>
__attribute__((noinline, weak)) void tma_warp_specialized_generic_moe_gemm_kernelLauncher(
    Input, int, int, cudaStream_t, int*, size_t*, cute::Shape<int32_t, int32_t, cute::_1>,
    cute::Shape<int32_t, int32_t, cute::_1>) {
  throw std::runtime_error("this kernel was not generated");
}
}  // namespace tensorrt_llm::kernels::cutlass_kernels_oss

namespace {

using namespace tensorrt_llm;
using sparkbuild::Group;
using bf16 = __nv_bfloat16;
using fp16 = half;
constexpr auto kFusion = Input::EpilogueFusion::FUSION;

std::vector<Config> candidates(bool fp8_activations) {
  int kind = Config::GROUPED_GEMM | Config::BLACKWELL | Config::FP4_ONLY;
  kind |= fp8_activations ? Config::FP8FP4_MIXED : Config::NONE;
  return kernels::cutlass_kernels::get_candidate_configs(121, 1, Config::CandidateConfigTypeParam(kind));
}

// With `workspace`, this only asks the kernel how much it needs.
void dispatch(int tile, Input input, int count, int blocks, size_t* workspace) {
  using Fp4 = kernels::cutlass_kernels::Fp4Type;
  input.swap_ab = SWAP;
  input.fusion = kFusion;
  input.fpX_block_scaling_type = Input::FpXBlockScalingType::NVFP4;
  for (Config config : candidates(false)) {
    if (int(config.tile_config_sm120) == tile) {
      return kernels::cutlass_kernels_oss::dispatchMoeGemmSelectTileShapeTmaWarpSpecialized<
          Fp4, Fp4, OUT, cutlass_extensions::EpilogueOpDefault, kFusion>(
          input, count, config, blocks, nullptr, nullptr, workspace);
    }
  }
  throw std::runtime_error("this tile is not a candidate");
}

void run(int tile, Group const* groups, int count, int blocks) {
  sparkbuild::Uploads uploads;
  auto each = [&](auto field) { return uploads.each(groups, count, field); };
  auto bytes = [](void* pointer) { return static_cast<uint8_t const*>(pointer); };
  auto scales = [](int rows, int k) {
    return Input::NVFP4BlockScaledConfig::tile_atom_to_shape_SFA(cute::make_shape(rows, 0, k, 1));
  };
  Input input;
  input.shape_info = {count, each([](Group g) {
                        return cute::Shape<int64_t, int64_t, int64_t>{SWAP ? g.n : g.m, SWAP ? g.m : g.n, g.k};
                      }), nullptr};
  input.ptr_act = each([](Group g) -> void const* { return g.a; });
  input.ptr_weight = each([](Group g) -> void const* { return g.b; });
  input.ptr_d = each([](Group g) { return g.d; });
  // Each of these strides has one number that is not a constant.
  input.stride_act = input.stride_weight = each([](Group g) { return int64_t(g.k); });
  input.stride_d = each([](Group g) { return int64_t(g.n); });
  input.fpX_block_scaling_factors_act = each([&](Group g) { return bytes(g.a_scales); });
  input.fpX_block_scaling_factors_weight = each([&](Group g) { return bytes(g.b_scales); });
  input.fpX_block_scaling_factors_stride_act = each([&](Group g) { return scales(g.m, g.k); });
  input.fpX_block_scaling_factors_stride_weight = each([&](Group g) { return scales(g.n, g.k); });
  float const* one = uploads.each(groups, 1, [](Group) { return 1.0f; });
  input.alpha_scale_ptr_array = each([&](Group) { return one; });

  // The fused finalize adds each row, weighted, to its token's. Here each token has one row.
  int n = groups->n, rows = 0, token = 0;
  for (int i = 0; i < count; ++i) rows += groups[i].m;
  std::vector<Group> tokens(rows);
  int const* indices = uploads.each(tokens.data(), rows, [&](Group) { return token++; });
  float const* weights = uploads.each(tokens.data(), rows, [](Group) { return 1.0f; });
  auto* summed = static_cast<OUT*>(uploads.reserve(sizeof(OUT) * rows * n));
  cudaMemset(summed, 0, sizeof(OUT) * rows * n);
  auto& finalize = input.fused_finalize_epilogue;
  finalize.ptr_source_token_index = each([&](Group g) { return std::exchange(indices, indices + g.m); });
  finalize.ptr_router_scales = each([&](Group) { return weights; });
  input.setFinalizeFusionParams(summed, n, rows, true);

  dispatch(tile, input, count, blocks, &input.gemm_workspace_size);
  input.gemm_workspace = static_cast<uint8_t*>(uploads.reserve(input.gemm_workspace_size));
  dispatch(tile, input, count, blocks, nullptr);
  for (int i = 0; i < count && kFusion == Input::EpilogueFusion::FINALIZE; summed += groups[i++].m * n) {
    cudaMemcpy(groups[i].d, summed, sizeof(OUT) * groups[i].m * n, cudaMemcpyDeviceToDevice);
  }
  if (cudaError_t error = cudaDeviceSynchronize()) throw std::runtime_error(cudaGetErrorString(error));
}

template <class Action>
char const* failure_of(Action action) {
  static std::string failure;
  try {
    action();
    return nullptr;
  } catch (std::exception const& error) {
    return (failure = error.what()).c_str();
  }
}

}  // namespace

#define EXPORT_AS(m, n, out)                                                                      \
  extern "C" char const* nvfp4_grouped_cooperative_##m##x##n##x64_##out(Group const* groups,      \
                                                                        int count, int blocks) {  \
    return failure_of([&] { run(cutlass_extensions::shape_tuple_to_enum(m, n, 32), groups, count, blocks); }); \
  }
#define EXPORT(m, n, out) EXPORT_AS(m, n, out)

EXPORT(128, 128, OUT)
EXPORT(128, 256, OUT)
EXPORT(256, 128, OUT)

// Prints each candidate, and whether its dispatch reaches a kernel. This needs no GPU.
extern "C" void list_candidates(bool fp8_activations) {
  for (Config config : candidates(fp8_activations)) {
    size_t workspace = 0;
    int tile = int(config.tile_config_sm120);
    char const* failure = failure_of([&] { dispatch(tile, {}, 8, 48, &workspace); });
    printf("%s %s\n", cutlass_extensions::get_tile_shape_name(config.tile_config_sm120).c_str(),
           !failure && workspace ? "dispatched" : "absent");
  }
}
