// The SM120 mainloop for FP8 operands that come as arrays of pointers, as in a grouped GEMM.
//
// Neither half is new. Fetching through per-group TMA descriptors is the same as on Hopper, and
// multiplying what has arrived is the same as in the dense SM120 mainloop. This joins the two.

#pragma once

#include "cutlass/gemm/collective/sm120_mma_tma.hpp"
#include "cutlass/gemm/collective/sm90_mma_array_tma_gmma_ss_warpspecialized.hpp"

namespace cutlass::gemm::collective {

namespace detail {

// Hopper's mainloop insists on one of its own MMAs. We never call it, so any on bytes will do.
using UnusedHopperMma = decltype(cute::make_tiled_mma(
    cute::GMMA::ss_op_selector<uint8_t, uint8_t, int32_t, cute::Shape<cute::_64, cute::_8, cute::_32>>()));

template <class Dense, class Schedule, class StrideA, class StrideB>
using HopperProducerFor = CollectiveMma<
    MainloopSm90ArrayTmaGmmaWarpSpecialized<Dense::DispatchPolicy::Stages,
                                            typename Dense::DispatchPolicy::ClusterShape, Schedule>,
    typename Dense::TileShape, typename Dense::ElementA, StrideA, typename Dense::ElementB, StrideB,
    UnusedHopperMma, typename Dense::GmemTiledCopyA, typename Dense::SmemLayoutAtomA, void,
    cute::identity, typename Dense::GmemTiledCopyB, typename Dense::SmemLayoutAtomB, void,
    cute::identity>;

}  // namespace detail

// `Dense` is the dense SM120 mainloop for one group's problem.
//
// Descriptor fencing comes with the base: before it publishes a replaced descriptor, its
// tensormaps_cp_fence_release commits and waits, and the kernel acquires before the next load.
template <class Dense, class Schedule, class StrideA, class StrideB>
struct Sm120PtrArrayMma : detail::HopperProducerFor<Dense, Schedule, StrideA, StrideB> {
  using Producer = detail::HopperProducerFor<Dense, Schedule, StrideA, StrideB>;

  static_assert(cute::sizeof_bits_v<typename Dense::ElementA> == 8 &&
                    cute::sizeof_bits_v<typename Dense::ElementB> == 8,
                "This SM120 ptr-array mainloop takes 8-bit operands only: FP4 and FP6 need TMA to "
                "unpack them, which Hopper's producer cannot ask for. Use CUTLASS 4.6 or newer.");

  using DispatchPolicy = MainloopSm120ArrayTmaWarpSpecialized<
      Dense::DispatchPolicy::Stages, Schedule::SchedulerPipelineStageCount,
      typename Dense::DispatchPolicy::ClusterShape, Schedule>;
  using ArchTag = typename DispatchPolicy::ArchTag;
  using TiledMma = typename Dense::TiledMma;
  using ElementAccumulator = typename Dense::ElementAccumulator;
  using TensorStorage = typename Dense::TensorStorage;
  using typename Producer::MainloopPipeline;
  using typename Producer::Params;
  using typename Producer::PipelineState;

  static_assert(cute::is_same_v<typename Producer::SmemLayoutA, typename Dense::SmemLayoutA> &&
                    cute::is_same_v<typename Producer::SmemLayoutB, typename Dense::SmemLayoutB> &&
                    offsetof(typename Producer::TensorStorage, smem_B) == offsetof(TensorStorage, smem_B),
                "The producer would not put this tile where the consumer looks for it.");

  template <class Inputs, class Descriptors, class BlockCoord, class KTileIterator>
  CUTLASS_DEVICE void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                           Inputs const& inputs, Descriptors const& descriptors,
                           BlockCoord const& block, KTileIterator k_tile, int k_tiles, int thread,
                           uint32_t rank_in_cluster, TensorStorage& storage) {
    Producer::load(params, pipeline, state, inputs, descriptors, block, k_tile, k_tiles, thread,
                   rank_in_cluster, reinterpret_cast<typename Producer::TensorStorage&>(storage));
    // One lane issues the loads. The others must not run ahead and replace the descriptors.
    __syncwarp();
  }

  // CUTLASS 4.5 passes the block's coordinates, and 4.4 does not.
  template <class Accumulators, class... BlockCoord>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                          int k_tiles, int thread, TensorStorage& storage, Params const&,
                          BlockCoord&... block) {
    typename Dense::Params const unread{};
    Dense{}.mma(pipeline, state, accumulators, k_tiles, thread, storage, unread, block...);
  }

  // Unlike Hopper's, this consumer has released every stage by the time that `mma` returns.
  CUTLASS_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}
};

}  // namespace cutlass::gemm::collective
