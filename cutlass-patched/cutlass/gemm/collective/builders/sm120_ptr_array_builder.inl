// Builds the SM120 ptr-array mainloop, from what the dense builder chooses for one group.

#pragma once

#include "cutlass/gemm/collective/builders/sm120_mma_builder.inl"
#include "cutlass/gemm/collective/sm120_mma_ptr_array.hpp"

namespace cutlass::gemm::collective {

namespace detail {

// A grouped kernel also keeps descriptors and its scheduler's queue in shared memory, which the
// dense builder does not know. They are under 1 KiB, and the tiles after them are aligned to that.
template <class Count>
struct Sm120RoomForGroups {
  using Type = Count;
};

template <int Bytes>
struct Sm120RoomForGroups<StageCountAutoCarveout<Bytes>> {
  using Type = StageCountAutoCarveout<Bytes + 1024>;
};

template <class Tag>
inline constexpr bool is_ptr_array_pingpong =
    cute::is_base_of_v<KernelPtrArrayTmaWarpSpecializedPingpong, Tag>;

template <class Tag>
inline constexpr bool is_ptr_array_cooperative =
    cute::is_base_of_v<KernelPtrArrayTmaWarpSpecializedCooperative, Tag>;

}  // namespace detail

template <class ElementA, class LayoutA, int AlignmentA, class ElementB, class LayoutB,
          int AlignmentB, class Accumulator, class TileShape, class ClusterShape, class Stages,
          class Tag>
struct CollectiveBuilder<
    arch::Sm120, arch::OpClassTensorOp, ElementA, LayoutA, AlignmentA, ElementB, LayoutB,
    AlignmentB, Accumulator, TileShape, ClusterShape, Stages, Tag,
    // Tuples are the blockwise builder's.
    cute::enable_if_t<!cute::is_tuple_v<ElementA> && !cute::is_tuple_v<ElementB> &&
                      !cute::is_tuple_v<LayoutA> && !cute::is_tuple_v<LayoutB> &&
                      (detail::is_ptr_array_pingpong<Tag> || detail::is_ptr_array_cooperative<Tag>)>> {
  static constexpr bool kPingpong = detail::is_ptr_array_pingpong<Tag>;

  using Dense = CollectiveBuilder<
      arch::Sm120, arch::OpClassTensorOp, ElementA, cute::remove_pointer_t<LayoutA>, AlignmentA,
      ElementB, cute::remove_pointer_t<LayoutB>, AlignmentB, Accumulator, TileShape, ClusterShape,
      typename detail::Sm120RoomForGroups<Stages>::Type,
      cute::conditional_t<kPingpong, KernelTmaWarpSpecializedPingpong,
                          KernelTmaWarpSpecializedCooperative>>;

  using Schedule = cute::conditional_t<
      kPingpong, KernelPtrArrayTmaWarpSpecializedPingpongSm120<Dense::SchedulerPipelineStageCount>,
      KernelPtrArrayTmaWarpSpecializedCooperativeSm120<Dense::SchedulerPipelineStageCount>>;

  using CollectiveOp = Sm120PtrArrayMma<typename Dense::CollectiveOp, Schedule,
                                        TagToStrideA_t<LayoutA>, TagToStrideB_t<LayoutB>>;
};

}  // namespace cutlass::gemm::collective
