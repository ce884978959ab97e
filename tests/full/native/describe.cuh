// Makes each kernel of a unit describe itself with no GPU: its sizes, and the TMA descriptors that it
// asks the driver for. It prints a line of JSON for each.

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include "block_scaled_gemm.cuh"

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank,
                                           void*, cuuint64_t const* sizes, cuuint64_t const* strides,
                                           cuuint32_t const* box, cuuint32_t const*,
                                           CUtensorMapInterleave interleave,
                                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                           CUtensorMapFloatOOBfill) {
  auto list = [](char const* name, auto* values, int count) {
    printf(", \"%s\": [", name);
    for (int i = 0; i < count; ++i) printf("%s%lu", i ? ", " : "", uint64_t(values[i]));
    printf("]");
  };
  int bits = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B ? 4
             : type == CU_TENSOR_MAP_DATA_TYPE_UINT8      ? 8
             : type == CU_TENSOR_MAP_DATA_TYPE_UINT16     ? 16
                                                          : 0;
  printf("{\"bits\": %d, \"interleave\": %d, \"swizzle\": %d", bits, interleave, swizzle);
  list("sizes", sizes, rank);
  list("strides", strides, rank - 1);
  list("box", box, rank);
  puts("}");
  return CUDA_SUCCESS;
}

template <class Gemm>
int describe(char const* name) {
  using Mainloop = typename Gemm::Mainloop;
  printf("{\"kernel\": \"%s\", \"shared_bytes\": %d, \"stages\": %d}\n", name,
         int(Gemm::Kernel::SharedStorageSize), Mainloop::DispatchPolicy::Stages);
  sparkbuild::Uploads uploads;
  sparkbuild::Group group{300, 272, 704};
  auto arguments = Gemm::arguments(&group, 1, uploads);
  Mainloop::to_underlying_arguments(arguments.problem_shape, arguments.mainloop, nullptr);
  return 0;
}

#undef SPARKBUILD_NAMED_GEMM
#define SPARKBUILD_NAMED_GEMM(name, ...)                                 \
  using name##_gemm = BlockScaledGemm<__VA_ARGS__>;                      \
  struct name##_kernel : name##_gemm::Kernel {};                         \
  void* name##_code = (void*)cutlass::device_kernel<name##_kernel>;      \
  int name##_described = describe<name##_gemm>(#name);
