// SM120 block-scaled GEMMs with a C interface, for the self-test and the benchmark. They are
// assembled as FlashInfer assembles its own, and serve no traffic.

#pragma once

#include <vector>

#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/group_array_problem_shape.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace sparkbuild {

using namespace cute;

// These names make up a kernel's own, by which sparkbuild_self_test.block_scaled finds it.
using nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
using mxfp4 = cutlass::mx_float4_t<cutlass::float_e2m1_t>;
using mxfp8 = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
using bf16 = cutlass::bfloat16_t;
using fp16 = cutlass::half_t;
enum Kind { dense, grouped };
enum Schedule { cooperative, pingpong };

// D = A x transpose(B), in device memory. Scales are in CUTLASS's blocked layout.
struct Group {
  int m, n, k;
  void *a, *b, *a_scales, *b_scales, *d;
};

// Device copies of host arrays, until it goes out of scope.
class Uploads {
  std::vector<void*> buffers_;

 public:
  ~Uploads() {
    for (void* buffer : buffers_) cudaFree(buffer);
  }

  void* reserve(size_t bytes) {
    cudaMalloc(&buffers_.emplace_back(), bytes);
    return buffers_.back();
  }

  template <class Field>
  auto* each(Group const* groups, int count, Field field) {
    std::vector<decltype(field(*groups))> values;
    for (int i = 0; i < count; ++i) values.push_back(field(groups[i]));
    size_t bytes = values.size() * sizeof(values[0]);
    auto* copy = static_cast<decltype(values.data())>(reserve(bytes));
    cudaMemcpy(copy, values.data(), bytes, cudaMemcpyHostToDevice);
    return copy;
  }
};

template <class A, class B, Kind kKind, Schedule kSchedule, int M, int N, int K, class Out,
          class DenseScheduler = void>
struct BlockScaledGemm {
  static constexpr bool kGrouped = kKind == grouped;
  template <class Layout>
  using Each = conditional_t<kGrouped, Layout*, Layout>;
  using Rows = Each<cutlass::layout::RowMajor>;
  using Tile = Shape<Int<M>, Int<N>, Int<K>>;
  using Cluster = Shape<_1, _1, _1>;
  using Problem = conditional_t<kGrouped, cutlass::gemm::GroupProblemShape<Shape<int, int, int>>,
                                Shape<int, int, int, int>>;
  using Pingpong = conditional_t<kGrouped, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong,
                                 cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  // An operand that is narrower than the other is unpacked, 128 elements at a time.
  static constexpr int kAlignment = is_same_v<A, B> ? 32 : 128;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Out, Rows, 8, Out, Rows, 8,
      cutlass::epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, A, Rows, kAlignment, B,
      Each<cutlass::layout::ColumnMajor>, kAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      conditional_t<kSchedule == pingpong, Pingpong,
                    cutlass::gemm::collective::KernelScheduleAuto>>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Problem, Mainloop, Epilogue,
                                                      conditional_t<kGrouped, void, DenseScheduler>>;

  static_assert(Kernel::SharedStorageSize <= 101376,
                "This tile needs more shared memory than an SM12x block can have.");

  static typename Kernel::Arguments arguments(Group const* groups, int count, Uploads& uploads) {
    using Scale = typename Mainloop::ElementSF;
    using Scales = typename Mainloop::Sm1xxBlkScaledConfig;
    // One value for a dense kernel, and an array of them for a grouped one.
    auto per_group = [&](auto field) {
      if constexpr (kGrouped) {
        return uploads.each(groups, count, field);
      } else {
        return field(*groups);
      }
    };
    auto stride = [](auto strides, int elements) {
      std::remove_pointer_t<decltype(strides)> result{};
      get<0>(result) = elements;
      return result;
    };
    auto sizes = [](Group g) { return make_shape(g.m, g.n, g.k, 1); };

    typename Kernel::Arguments result{};
    if constexpr (kGrouped) {
      result.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
      result.problem_shape = {count, per_group([](Group g) { return make_shape(g.m, g.n, g.k); }), nullptr};
    } else {
      result.mode = cutlass::gemm::GemmUniversalMode::kGemm;
      result.problem_shape = sizes(*groups);
    }
    result.mainloop = {
        per_group([](Group g) { return static_cast<typename Mainloop::ElementA const*>(g.a); }),
        per_group([&](Group g) { return stride(typename Mainloop::StrideA{}, g.k); }),
        per_group([](Group g) { return static_cast<typename Mainloop::ElementB const*>(g.b); }),
        per_group([&](Group g) { return stride(typename Mainloop::StrideB{}, g.k); }),
        per_group([](Group g) { return static_cast<Scale const*>(g.a_scales); }),
        per_group([&](Group g) { return Scales::tile_atom_to_shape_SFA(sizes(g)); }),
        per_group([](Group g) { return static_cast<Scale const*>(g.b_scales); }),
        per_group([&](Group g) { return Scales::tile_atom_to_shape_SFB(sizes(g)); })};
    result.epilogue.ptr_D = per_group([](Group g) { return static_cast<Out*>(g.d); });
    result.epilogue.dC = result.epilogue.dD =
        per_group([&](Group g) { return stride(typename Epilogue::StrideD{}, g.n); });
    return result;
  }

  // Returns why it failed, or null. Few `blocks` make each of them cross many tiles and groups.
  // It then runs `repeats` times more, and sets `seconds` to their mean.
  template <class NamedKernel>
  static char const* run(Group const* groups, int count, int blocks, int repeats, float* seconds) {
    Uploads uploads;
    auto given = arguments(groups, count, uploads);
    cudaGetDevice(&given.hw_info.device_id);
    given.hw_info.sm_count = blocks;
    cutlass::gemm::device::GemmUniversalAdapter<NamedKernel> gemm;
    cutlass::Status status = gemm.can_implement(given);
    if (status == cutlass::Status::kSuccess) {
      status = gemm.run(given, uploads.reserve(gemm.get_workspace_size(given)));
    }
    if (repeats && status == cutlass::Status::kSuccess) {
      cudaEvent_t ends[2];
      for (auto& event : ends) cudaEventCreate(&event);
      cudaEventRecord(ends[0]);
      for (int i = 0; i < repeats && status == cutlass::Status::kSuccess; ++i) status = gemm.run();
      cudaEventRecord(ends[1]);
      cudaEventSynchronize(ends[1]);
      cudaEventElapsedTime(seconds, ends[0], ends[1]);
      *seconds /= 1000.0f * repeats;
      for (auto event : ends) cudaEventDestroy(event);
    }
    if (cudaError_t error = cudaDeviceSynchronize()) return cudaGetErrorString(error);
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

#ifndef SPARKBUILD_DENSE_SCHEDULER
#define SPARKBUILD_DENSE_SCHEDULER void
#endif

#define SPARKBUILD_NAMED_GEMM(name, ...)                                                       \
  using name##_gemm = BlockScaledGemm<__VA_ARGS__, SPARKBUILD_DENSE_SCHEDULER>;                \
  struct name##_kernel : name##_gemm::Kernel {};                                               \
  extern "C" __attribute__((visibility("default"))) char const* name(Group const* groups,      \
                                                                     int count, int blocks) {  \
    return name##_gemm::run<name##_kernel>(groups, count, blocks, 0, nullptr);                 \
  }                                                                                            \
  extern "C" __attribute__((visibility("default"))) char const* name##_timed(                  \
      Group const* groups, int count, int blocks, int repeats, float* seconds) {               \
    return name##_gemm::run<name##_kernel>(groups, count, blocks, repeats, seconds);           \
  }

#define SPARKBUILD_GEMM(format, kind, schedule, m, n, k, out)                                  \
  SPARKBUILD_NAMED_GEMM(format##_##kind##_##schedule##_##m##x##n##x##k##_##out, format, format, \
                        kind, schedule, m, n, k, out)

}  // namespace sparkbuild
